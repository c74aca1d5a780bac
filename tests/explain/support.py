"""Kernels and helpers for the tests of reports."""

import xml.etree.ElementTree as ElementTree

import tilepipe as tp
from tests.support import matrices

ASCEND = "huawei/ascend-910b"


@tp.kernel
def matmul(a, b, c, *, bm=64, bn=64, bk=32, depth=3):
    for i, j in tp.grid(tp.cdiv(c.shape[0], bm), tp.cdiv(c.shape[1], bn)):
        acc = tp.zeros((bm, bn), tp.float32)
        for k in tp.pipeline(tp.cdiv(a.shape[1], bk), depth=depth):
            x = tp.load(a, (i * bm, k * bk), (bm, bk))
            y = tp.load(b, (k * bk, j * bn), (bk, bn))
            acc += x @ y
        tp.store(c, (i * bm, j * bn), acc)


@tp.kernel
def total(x, out, *, trips=5, name="fetch"):
    for i in tp.grid(1):
        acc = tp.zeros((8, 32), tp.float32)
        for k in tp.pipeline(trips):
            with tp.step(name, stage=0):
                tile = tp.load(x, (k * 8, 0), (8, 32))
            with tp.step("square", stage=1):
                squared = tile * tile
            with tp.step("add", stage=1):
                acc += squared
        tp.store(out, (i, 0), acc)


def compile_matmul(target, size=(64, 64, 128), **options):
    return matmul.compile(*matrices(*size), target=target, **options)


def texts(svg):
    """It also shows that the picture is well formed."""
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def lanes(report, panel=0):
    return report.contents[0].panels[panel].chart.lanes
