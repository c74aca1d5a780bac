"""How well the timing model ranks configurations, by Spearman's rank correlation.

    python -m benchmarks.ranking [--against cpu ascend] [--kernels NAME ...]

The model is compared with times measured on this CPU, and with the Ascend simulator, which is a
finer model and no measurement. The configurations are `tp.autotune`'s default space. "Regret" is
how much slower the model's first choice is than the best. For the CPU, "repeat" is the correlation
of one measurement with a second, which no model can be expected to beat.
"""

import argparse
import warnings

import numpy as np

import tilepipe as tp
from benchmarks.gallery_cases import CASES

KERNELS = ("matmul", "int4_matmul", "flash_attention", "softmax", "layer_norm", "scan")
SETTINGS = {
    "cpu": ("llvm", "measured", {"trips": 8, "blocks": 4}, {"trips": 8, "blocks": 64}),
    "ascend": (
        "huawei/ascend-910b",
        "simulated",
        {"trips": 4, "blocks": 2},
        {"trips": 4, "blocks": 4},
    ),
}
"""The target, the method, and the sizes for kernels with products and for those on rows."""


def average_ranks(values):
    values = np.asarray(values)
    return [(values < value).sum() + ((values == value).sum() - 1) / 2 for value in values]


def spearman(a, b):
    """NaN if either is constant."""
    with np.errstate(invalid="ignore"):
        return np.corrcoef(average_ranks(a), average_ranks(b))[0, 1]


def times(kernel, arrays, target, method):
    tuning = tp.autotune(kernel, *arrays, target=target, method=method, resume=False)
    return {trial.label: trial.seconds for trial in tuning.trials if trial.seconds is not None}


def row(name, against):
    target, method, for_products, for_rows = SETTINGS[against]
    case = CASES[name]
    arrays = case.arguments(**(for_rows if "rows" in case.small else for_products))
    found, modelled = (times(case.kernel, arrays, target, how) for how in (method, "modelled"))
    again = times(case.kernel, arrays, target, method) if method == "measured" else None
    labels = [label for label in modelled if label in found]
    actual, predicted = ([table[label] for label in labels] for table in (found, modelled))
    repeat = f"{spearman(actual, [again[label] for label in labels]):.2f}" if again else ""
    return (
        f"| {name} | {len(labels)} | {spearman(actual, predicted):.2f} | "
        f"{actual[0] / min(actual) - 1:.0%} | {max(actual) / min(actual):.1f}x | {repeat} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", default=list(SETTINGS), choices=list(SETTINGS))
    parser.add_argument("--kernels", nargs="+", default=KERNELS, choices=list(CASES))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for against in options.against:
        print(f"\nThe model against {SETTINGS[against][1]} times for {SETTINGS[against][0]}\n")
        print("| Kernel | Configurations | Correlation | Regret | Slowest over best | Repeat |")
        print("|---" * 6 + "|")
        for name in options.kernels:
            print(row(name, against), flush=True)


if __name__ == "__main__":
    main()
