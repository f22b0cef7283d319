"""One site of each kind, with as little else as possible. Each takes a tensor and a true flag."""

import logging
import math
import warnings

import torch

logger = logging.getLogger("benchmark")
logger.addHandler(logging.NullHandler())


def branch(x: torch.Tensor, flag: torch.Tensor):
    if flag:
        y, z = x, flag
    else:
        y, z = flag, x
    return y, z


def ternary(x: torch.Tensor, flag: torch.Tensor):
    return x if flag else flag


def compound_test(x: torch.Tensor, flag: torch.Tensor):
    return x if flag and not x else flag


def early_return(x: torch.Tensor, flag: torch.Tensor):
    if flag:
        return x
    return flag


def guard(x: torch.Tensor, flag: torch.Tensor):
    if not flag:
        raise ValueError("no")


def assertion(x: torch.Tensor, flag: torch.Tensor):
    assert flag, f"{x}"


def torch_check(x: torch.Tensor, flag: torch.Tensor):
    torch._check_tensor_all(flag)


def disabled_log(x: torch.Tensor, flag: torch.Tensor):
    logger.debug("%s", x)


def formatted_log(x: torch.Tensor, flag: torch.Tensor):
    logger.debug("%s", x.item())


def ignored_warning(x: torch.Tensor, flag: torch.Tensor):
    warnings.warn("ignored", stacklevel=1)


def log_in_branch(x: torch.Tensor, flag: torch.Tensor):
    if flag:
        logger.debug("%s", x)


def written_log_in_branch(x: torch.Tensor, flag: torch.Tensor):
    if flag:
        logger.warning("dropped by the handler")


def written_log_for_caller_in_branch(x: torch.Tensor, flag: torch.Tensor):
    if flag:
        logger.warning("dropped by the handler", stacklevel=2)


def warning_in_branch(x: torch.Tensor, flag: torch.Tensor):
    if flag:
        warnings.warn("ignored", stacklevel=1)


def warning_for_caller_in_branch(x: torch.Tensor, flag: torch.Tensor):
    if flag:
        warnings.warn("ignored", stacklevel=2)


def scalar(x: torch.Tensor, flag: torch.Tensor):
    return x * x.item()


def tensor_as_number(x: torch.Tensor, flag: torch.Tensor):
    return x * math.sqrt(x)


def constant(x: torch.Tensor, flag: torch.Tensor):
    return x[torch.arange(1).tolist()]


def mask(x: torch.Tensor, flag: torch.Tensor):
    return x[x > 0].sum()


def loop_exit(x: torch.Tensor, flag: torch.Tensor):
    for _ in range(2):
        if flag:
            break
        x = x + 1
    return x


def while_loop(x: torch.Tensor, flag: torch.Tensor):
    while x < 0:
        x = x + 1
    return x
