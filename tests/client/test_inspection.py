import itertools

import array_api_strict as strict
import numpy as np
import pytest

import teletensor as tt

STANDARD = strict.__array_namespace_info__().dtypes()
KINDS = ("bool", "signed integer", "unsigned integer", "integral", "real floating", "complex floating", "numeric")


def test_a_tensor_leads_to_the_namespace_of_each_version(session):
    x = tt.ones(1)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2022.12") is tt
    assert tt.__array_api_version__ == "2025.12"
    with pytest.raises(ValueError, match=r"2025\.12"):
        x.__array_namespace__(api_version="2099.12")


def test_the_namespace_describes_its_devices_without_waiting(session):
    info, x = tt.__array_namespace_info__(), tt.ones(1)
    assert (info.devices(), info.default_device()) == (tuple(tt.devices()), x.device)
    assert info.dtypes(device=x.device) == {name: getattr(tt, name) for name in STANDARD}
    assert session.stats().round_trips == 0
    with pytest.raises(ValueError, match="no device 'cuda:7'"):
        info.default_dtypes(device="cuda:7")


def test_the_stated_number_of_dimensions_is_the_real_limit(session):
    capabilities = tt.__array_namespace_info__().capabilities()
    assert capabilities.keys() == strict.__array_namespace_info__().capabilities().keys()
    shape = (1,) * capabilities["max dimensions"]
    assert (tt.ones(shape) + 1).sum().item() == 2
    with pytest.raises(ValueError, match="dimensions"):
        tt.ones((*shape, 1))


@pytest.mark.parametrize("default", [tt.float32, tt.float64], ids=str)
def test_the_stated_default_dtypes_are_those_that_new_tensors_get(default, session, request):
    request.addfinalizer(lambda: tt.set_default_dtype(tt.float32))
    tt.set_default_dtype(default)
    assert tt.__array_namespace_info__().default_dtypes() == {
        "real floating": default,
        "complex floating": tt.asarray(1j).dtype,
        "integral": tt.asarray(1).dtype,
        "indexing": tt.argmax(tt.ones(1)).dtype,
    }
    assert tt.asarray(1.0).dtype == default


@pytest.mark.parametrize("kind", [*KINDS, ("bool", "real floating")], ids=str)
def test_a_kind_holds_the_standards_dtypes(kind):
    expected = strict.__array_namespace_info__().dtypes(kind=kind).keys()
    assert tt.__array_namespace_info__().dtypes(kind=kind).keys() == expected
    assert {name for name in STANDARD if tt.isdtype(getattr(tt, name), kind)} == expected


def test_half_precision_is_real_floating():
    assert all(tt.isdtype(dtype, "real floating") for dtype in (tt.float16, tt.bfloat16))
    assert not tt.isdtype(tt.bfloat16, (tt.float16, "integral"))
    assert (tt.finfo(tt.bfloat16).bits, tt.finfo(tt.bfloat16).eps) == (16, 2**-7)


def test_the_limits_of_a_dtype_are_numpys_as_python_numbers(session):
    for name in ("float16", "float32", "float64", "complex64", "complex128"):
        ours, theirs = tt.finfo(tt.ones(1, dtype=name)), np.finfo(name)
        assert all(getattr(ours, field) == getattr(theirs, field) for field in vars(ours))
        assert type(ours.max) is float
    for name in strict.__array_namespace_info__().dtypes(kind="integral"):
        ours, theirs = tt.iinfo(getattr(tt, name)), np.iinfo(name)
        assert all(getattr(ours, field) == getattr(theirs, field) for field in vars(ours))


def test_promotion_is_the_standards_wherever_it_has_a_rule():
    compared = 0
    for first, second in itertools.product(STANDARD, repeat=2):
        try:
            expected = strict.result_type(STANDARD[first], STANDARD[second])
        except TypeError:
            continue
        compared += 1
        ours = getattr(tt, first), getattr(tt, second)
        assert STANDARD[tt.result_type(*ours).name] == expected
        assert tt.can_cast(*ours) == strict.can_cast(STANDARD[first], STANDARD[second])
    assert compared == 73


def test_result_type_foretells_an_op_beyond_the_standard(session):
    for dtype, other in itertools.product(
        (tt.int8, tt.float16, tt.bfloat16), (1, 1.5, 1j, tt.ones(1, dtype="float16"))
    ):
        assert tt.result_type(dtype, other) == (tt.ones(1, dtype=dtype) * other).dtype
    assert not tt.can_cast(tt.uint64, tt.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tt.finfo(tt.int8), "finfo: int8 is not a floating"),
        (lambda: tt.iinfo(tt.bool), "iinfo: bool is not an integer"),
        (lambda: tt.isdtype(tt.int8, "integer"), "use 'bool', 'signed integer'"),
        (tt.result_type, "at least one"),
    ],
)
def test_a_question_without_an_answer_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
