"""The back end for Huawei Ascend chips."""
