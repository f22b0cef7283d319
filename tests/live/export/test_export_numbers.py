"""A symbolic number has the text and the type of a Python number, wherever the model can tell."""

import contextlib
import io
import json
import logging
import numbers
import string
import warnings
from dataclasses import dataclass

import pytest
import torch
from support.data_dependent import Calling
from support.exports import both_modes, marked_line

import transpile

X = torch.linspace(-2, 3, 6)
GAINS = {"e1": 2.0, "e2": 3.0, "e01": 4.0, "[1]": 5.0, "1": 6.0, "Choice(number=1)": 7.0}
logger = logging.getLogger(__name__)


@dataclass
class Choice:
    number: int


def key_of(number):
    return f"e{number}"


def gain_of(key):
    return GAINS.get(key, 9.0)


def scale_in_place(x, key):
    x.mul_(gain_of(key))


def from_a_helper(x, ids):
    return x * gain_of(key_of(ids[0].item()))


def into_a_helper(x, ids):
    y = x.clone()
    scale_in_place(y, f"e{ids[0]}")
    return y


def through_a_list(x, ids):
    keys = []
    keys.append(f"e{ids[0].item():02d}")
    print(keys)
    return x * gain_of(keys[0])


def joined(x, ids):
    return x * gain_of("".join(map(str, ids.tolist())))


def of_a_list(x, ids):
    return x * gain_of(str(ids.tolist()))


def by_a_template(x, ids):
    return x * gain_of(string.Template("e$n").substitute(n=ids[0].item()))


def of_a_dataclass(x, ids):
    return x * gain_of(repr(Choice(ids[0].item())))


def by_its_ending(x, ids):
    name = "e{}".format(ids[0])  # noqa: UP032
    label = name.upper()
    return x * 2 if label.endswith("1") else x


def as_json(x, ids):
    return x * gain_of(json.dumps(ids.tolist()))


def for_its_effect(x, ids):
    y = x.clone()
    _ = y.mul_(gain_of(f"e{ids[0]}"))
    return y


def scale_by_id(x, ids):
    x.mul_(gain_of(f"e{ids[0]}"))


add_log_prior = scale_by_id


def under_a_name_like_a_loggers(x, ids):
    add_log_prior(y := x.clone(), ids)
    return y


def through_a_stream(x, ids):
    stream = io.StringIO()
    stream.write(f"e{ids[0].item()}")
    return x * gain_of(stream.getvalue())


def fails_with(ids):
    raise LookupError(f"e{ids[0].item()}")


def through_an_exception(x, ids):
    try:
        fails_with(ids)
    except LookupError as error:
        x = x * gain_of(error.args[0])
    return x


KEYED = (
    *(through_an_exception, for_its_effect, under_a_name_like_a_loggers, through_a_stream),
    *(from_a_helper, into_a_helper, through_a_list, joined, of_a_list, by_a_template),
    *(of_a_dataclass, by_its_ending, as_json),
)


@pytest.mark.parametrize("program", KEYED)
def test_text_that_decides_something_is_specialised(program):
    with pytest.warns(UserWarning, match="specialised"):
        module = transpile.export(Calling(program), (X, torch.tensor([1]))).module()
    torch.testing.assert_close(module(-X, torch.tensor([1])), program(-X, torch.tensor([1])))
    with pytest.raises(RuntimeError, match="differs from the example"):
        module(X, torch.tensor([2]))


@pytest.mark.parametrize("program", KEYED)
def test_strict_export_refuses_it(program):
    with pytest.raises(RuntimeError, match=r"test_export_numbers.py:\d+: cannot be exported"):
        transpile.export(Calling(program), (X, torch.tensor([1])), strict=True)


def of_a_size(x):
    return x * gain_of(f"e{x.shape[0] - 5}")  # here


def indexes_by_a_size(x):
    return x * GAINS[f"e{x.shape[0] - 5}"]  # here


def of_a_tensor(x):
    return x * gain_of(str(x.argmax()))  # here


@pytest.mark.parametrize("program", [of_a_size, indexes_by_a_size, of_a_tensor])
def test_text_that_cannot_be_fixed_is_an_error(program):
    shapes = {"args": ({0: torch.export.Dim("rows")},)}
    with pytest.raises(RuntimeError, match="What to do") as raised:
        transpile.export(Calling(program), (X,), dynamic_shapes=shapes)
    assert marked_line(program) in str(raised.value)


def say(text, level=logging.INFO):
    logger.log(level, text)


def describe(x):
    return f"{x.shape[0]} rows up to {x.max():.1f}"


def reports(x):
    peak = x.max().item()
    text = f"peak {peak:.2f}"
    text += f" of {x}"
    lines = [text]
    lines.append(describe(x))
    print("\n".join(lines))
    say(f"at {x.argmax().item():3d}")
    logger.warning("%s of %s", peak, x.shape)
    torch._assert(x.dim() == 1, f"got {x}")
    logger.debug(json.dumps({"peak": peak}, default=str, indent=1))
    with torch.profiler.record_function(f"peak {peak}") as _, torch.no_grad():
        return x * peak


def test_messages_leave_numbers_symbolic():
    shapes = {"args": ({0: torch.export.Dim("rows")},)}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*specialised")
        module = transpile.export(Calling(reports), (X,), dynamic_shapes=shapes).module()
    torch.testing.assert_close(module(X[:4]), X[:4] * X[3])


def test_a_message_of_a_model_without_source():
    scope = {"__name__": "__main__"}
    exec("def shows(x):\n    print(f'{x} {x.max():.1f}')\n    return x * 2", scope)
    module = transpile.export(Calling(scope["shows"]), (X,)).module()
    torch.testing.assert_close(module(-X), X * -2)


def checked(x, message):
    if x.dim() != 1:
        raise ValueError(message)
    return x


def describes_its_shape(x):
    notes = {}
    notes["shape"] = str(x.shape)
    return checked(x, f"got {x.shape[0]:d} rows") * len(notes)


def has_a_path_for_static_sizes(x):
    rows = x.shape[0]
    return x + x if isinstance(rows, int) and rows <= 6 else x * 2  # here


def test_a_size_stays_dynamic():
    program = describes_its_shape
    shapes = {"args": ({0: torch.export.Dim("rows")},)}
    module = transpile.export(Calling(program), (X,), dynamic_shapes=shapes).module()
    torch.testing.assert_close(module(X.repeat(2)), program(X.repeat(2)))


def asks_for_types(x):
    count, peak, is_any = (x > 0).sum().item(), x.max().item(), (x > 0).any().item()
    match count:
        case int():
            x = x + 1
    tests = (
        *(isinstance(count, int), isinstance(count, float), isinstance(count, numbers.Integral)),
        *(isinstance(peak, int | float), isinstance(peak, int), isinstance(is_any, bool)),
        *(isinstance(Choice, type), type(Choice) is type),
    )
    x = x * 2 if x.sum() > 0 else x * len(type(x.shape).__name__)
    return x[:, None] * torch.tensor(tests)


@both_modes
def test_a_number_has_its_python_type(strict):
    shapes = {"args": ({0: torch.export.Dim("rows")},)}
    program = transpile.export(Calling(asks_for_types), (X,), dynamic_shapes=shapes, strict=strict)
    for x in (X, X[:3] - 9):
        torch.testing.assert_close(program.module()(x), asks_for_types(x))
    assert "__getattribute__" not in vars(torch.SymInt)


def keys_its_results(x, ids):
    return {f"class{number}": x * number for number in ids.tolist()}


def test_the_keys_of_a_result():
    with pytest.warns(UserWarning, match="specialised"):
        module = transpile.export(Calling(keys_its_results), (X, torch.tensor([3, 2]))).module()
    torch.testing.assert_close(module(X, torch.tensor([3, 2])), {"class3": X * 3, "class2": X * 2})


def is_true(x, flags):
    return x + 1 if flags.any().item() is True else x  # here


def is_not_false(x, flags):
    flag = flags.any().item()  # here
    return x * (1 + (flag is not False))


@pytest.mark.parametrize("program", [is_true, is_not_false])
def test_a_flag_that_is_compared_by_identity(program):
    flags = torch.tensor([True, False])
    with pytest.warns(UserWarning, match=marked_line(program)):
        module = transpile.export(Calling(program), (X, flags)).module()
    torch.testing.assert_close(module(X, flags), program(X, flags))
    with pytest.raises(RuntimeError, match="differs from the example"):
        module(X, flags & False)


def has_type_int(x, ids):
    count = ids.sum().item()
    return x * count if type(count) is int else x


@both_modes
def test_the_type_of_a_number(strict):
    program = transpile.export(Calling(has_type_int), (X, torch.tensor([1, 2])), strict=strict)
    torch.testing.assert_close(program.module()(X, torch.tensor([2, 2])), X * 4)


def test_strict_export_refuses_an_identity():
    with pytest.raises(RuntimeError, match="compared with `is`"):
        transpile.export(Calling(is_true), (X, torch.tensor([True, False])), strict=True)


def bounds_a_float(x):
    total = x.sum().item()
    bounds = max(1.0, total), max(total, 1.0), min([2.0, total, 3.0]), min(total, 2.0)
    return torch.stack([torch.ones(2) * bound for bound in bounds])


def divides_by_a_count_or_one(x):
    return x / ((x > 0).sum().item() or 1)


@both_modes
@pytest.mark.parametrize("program", [bounds_a_float, divides_by_a_count_or_one])
def test_pythons_operators_on_a_number(program, strict):
    module = transpile.export(Calling(program), (X,), strict=strict).module()
    for x in (X, X - 9, X * torch.nan):
        torch.testing.assert_close(module(x), program(x), equal_nan=True)


def falls_back(x, ids):
    try:
        total = int(ids.numpy().sum())
    except Exception:
        total = 1
    with contextlib.suppress(Exception):
        x = x * {3: 10.0}[ids[0].item()]
    return x * total


def test_an_except_does_not_get_the_errors_of_symbols():
    with pytest.warns(UserWarning, match="specialised"):
        module = transpile.export(Calling(falls_back), (X, torch.tensor([3, 2]))).module()
    torch.testing.assert_close(module(X, torch.tensor([3, 2])), X * 50)


def caches_by_size(x):
    try:
        hash(x.shape[0])
    except TypeError:  # as einops does for a symbolic size
        return x + x
    return x * 2


def test_code_that_expects_a_symbol_keeps_it():
    shapes = {"args": ({0: torch.export.Dim("rows")},)}
    module = transpile.export(Calling(caches_by_size), (X,), dynamic_shapes=shapes).module()
    torch.testing.assert_close(module(X[:4]), X[:4] * 2)


def has_any(flags):
    return flags.any().item()


def doubled_if(x, flag):
    return x * 2 if flag is True else x


@dataclass(slots=True)
class Verdict:
    is_set: bool


def from_its_callee(x, flags):
    return x * 2 if has_any(flags) is True else x


def from_its_caller(x, flags):
    return doubled_if(x, has_any(flags))


def from_a_field(x, flags):
    verdict = Verdict(has_any(flags))
    return x * 2 if verdict.is_set is True else x


def from_a_dict(x, flags):
    options = {"flag": has_any(flags)}
    return x * 2 if options.get("flag") is True else x


def from_a_list(x, flags):
    return x * 2 if flags.tolist()[0] is True else x


def from_a_comparison(x, flags):
    count = flags.sum().item()
    return x * 2 if (count > 0) is True else x


def in_a_pattern(x, flags):
    match has_any(flags):
        case True:
            return x * 2
    return x


def in_an_arm(x, flags):
    flag = has_any(flags)
    if x.sum() > 0:
        x = x * (1 + (flag is True))
    return x


@pytest.mark.parametrize(
    "program",
    [
        *(from_its_callee, from_its_caller, from_a_field, from_a_dict, from_a_list),
        *(from_a_comparison, in_a_pattern, in_an_arm),
    ],
)
def test_a_flag_from_elsewhere_that_is_compared_by_identity(program):
    flags = torch.tensor([True, False])
    with pytest.warns(UserWarning, match="specialised"):
        module = transpile.export(Calling(program), (X, flags)).module()
    torch.testing.assert_close(module(X, flags), X * 2)
    with pytest.raises(RuntimeError, match="differs from the example"):
        module(X, flags & False)


def scaled_if_int(x, count):
    return x * count if type(count) in (int, float) else x


def test_the_type_of_an_argument():
    model = Calling(lambda x, ids: scaled_if_int(x, ids.sum().item()))
    program = transpile.export(model, (X, torch.tensor([1, 2])))
    torch.testing.assert_close(program.module()(X, torch.tensor([2, 2])), X * 4)


def compares_other_things(x, setting=True):
    count = (x > 0).sum().item()
    return x * (count > 2) if setting is True and type(x.shape) is torch.Size else x


def test_other_identities_leave_a_number_symbolic():
    module = transpile.export(Calling(compares_other_things), (X,), specialize=False).module()
    for x in (X, X - 9):
        torch.testing.assert_close(module(x), compares_other_things(x))


def pairs_a_size(x):
    size = x.shape[0]
    size = (size, size) if isinstance(size, int) else size
    return x.new_ones(size) * x


def indexes_the_pair(x):
    size = x.shape[0]
    size = (size, 2) if isinstance(size, numbers.Integral) else size
    return x * size[1]


@pytest.mark.parametrize("program", [pairs_a_size, indexes_the_pair])
def test_a_dynamic_size_is_an_int(program):
    shapes = {"args": ({0: torch.export.Dim("rows")},)}
    module = transpile.export(Calling(program), (X,), dynamic_shapes=shapes).module()
    torch.testing.assert_close(module(X[:4]), program(X[:4]))


@pytest.mark.parametrize("dim", [torch.export.Dim("rows"), torch.export.Dim.AUTO])
def test_a_path_for_symbols_is_reported(dim):
    model, shapes = Calling(has_a_path_for_static_sizes), {"args": ({0: dim},)}
    with pytest.warns(UserWarning, match=marked_line(has_a_path_for_static_sizes)):
        module = transpile.export(model, (X,), dynamic_shapes=shapes).module()
    torch.testing.assert_close(module(X.repeat(2)), X.repeat(2) * 2)


def misses_here(x):
    return x * GAINS.get(f"e{x.shape[0]}", 9.0)  # here


def misses_in_a_helper(x):
    key = "e" + str(x.shape[0])  # here
    return x * gain_of(key)


def key_for(x):
    return f"e{x.shape[0]}"  # here


def misses_in_its_caller(x):
    return x * 2 if key_for(x) in GAINS else x


@pytest.mark.parametrize(
    "program, marked",
    [(misses_here,) * 2, (misses_in_a_helper,) * 2, (misses_in_its_caller, key_for)],
)
def test_a_key_from_a_size_that_the_example_misses_too(program, marked):
    shapes = {"args": ({0: torch.export.Dim("rows")},)}
    with pytest.raises(RuntimeError, match="What to do") as raised:
        transpile.export(Calling(program), (X,), dynamic_shapes=shapes)
    assert marked_line(marked) in str(raised.value)
