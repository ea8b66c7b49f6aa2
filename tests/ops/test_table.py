"""Walks the op table: every op, on every dtype that it accepts and in every layout, against its oracle."""

import numpy as np
import pytest

import teletensor as tt
from teletensor_proto import dtypes
from teletensor_proto.ops import OPS
from tests.ops.records import RECORDS
from tests.support.arrays import ALL_DTYPES, LAYOUTS, assert_close, assert_identical, sample


def arrays_for(record, case, dtype):
    # Libraries disagree about complex functions at infinity, where C's rules are optional.
    special = record.special and dtype.kind != "c"
    return [
        operand if isinstance(operand, np.ndarray) else sample(operand, dtype, seed, special)
        for seed, operand in enumerate(case.operands)
    ]


def check_against_oracle(name):
    record = RECORDS[name]
    for dtype in ALL_DTYPES:
        if dtypes.kind_of(dtype) not in record.accepts.kinds:
            continue
        results, expected = {}, {}
        for case in record.cases:
            arrays = arrays_for(record, case, dtype)
            for layout, upload in LAYOUTS.items():
                label = f"{name} on {layout} {dtype}, {case}"
                results[label] = record.function(*map(upload, arrays), **case.kwargs)
                with np.errstate(all="ignore"):
                    expected[label] = record.oracle(*arrays, **case.kwargs)
        for label, actual in tt.read(results).items():
            exact = record.exact and (not record.approximate or "contiguous" in label)
            if exact and results[label].device == "cpu" and dtype.kind != "c":
                assert_identical(actual, expected[label], label)
            else:
                assert_close(actual, expected[label], label, steps=64)


def test_every_op_has_a_record():
    assert RECORDS.keys() == OPS.keys()


@pytest.mark.parametrize("name", RECORDS)
def test_op_agrees_with_its_oracle(name, device_session):
    check_against_oracle(name)
    assert device_session.stats().bytes_in_use == 0


@pytest.mark.parametrize("name", RECORDS)
def test_op_agrees_with_its_oracle_in_blocks_on_threads(name, tiny_blocks_server):
    with tt.connect(tiny_blocks_server.grpc_url, new=True):
        check_against_oracle(name)


@pytest.mark.parametrize("name", [name for name, record in RECORDS.items() if record.accepts is not dtypes.ANY])
def test_op_refuses_other_dtypes_by_name_or_computes_in_float(name, server):
    record = RECORDS[name]
    with tt.connect(server.grpc_url, new=True):
        for dtype in ALL_DTYPES:
            if dtypes.kind_of(dtype) in record.accepts.kinds:
                continue
            case = record.cases[0]
            arrays = arrays_for(record, case, dtype)
            if (
                dtype.kind in "biu"
                and "float_dtype" in OPS[name].params
                and dtypes.Kind.INTEGER not in record.accepts.kinds
            ):
                floats = (tt.asarray(array.astype(np.float32)) for array in arrays)
                assert_identical(record.function(*map(tt.asarray, arrays)), record.function(*floats))
            else:
                with pytest.raises(TypeError, match=f"^{name}: .*{dtype}"):
                    record.function(*map(tt.asarray, arrays), **case.kwargs)
