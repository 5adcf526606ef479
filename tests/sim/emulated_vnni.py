"""Stand-ins for the instructions of AVX-512 and VNNI, so that a CPU with only AVX2 can test the code around them."""

from llvmlite import ir

from spikerig.support import llvm

_real_call = llvm.call_by_name


def install(*features):
    """Make `dots.py` believe that the CPU has these `features`. It must not have been imported yet."""
    llvm.cpu_has = lambda *asked: any(feature in (*features, "avx2") for feature in asked)
    llvm.call_by_name = _call


def _call(builder, name, result_type, *args):
    if name.startswith("llvm.x86.avx512.vpdpbusd."):
        assert int(name.rpartition(".")[2]) == 32 * result_type.count
        sums, unsigned, signed = args
        return builder.add(sums, _dot(builder, unsigned, signed, result_type, bits=8, widen_left=builder.zext))
    if name == "llvm.x86.avx512.pmaddw.d.512":
        assert result_type.count == 16
        return _dot(builder, *args, result_type, bits=16, widen_left=builder.sext)
    return _real_call(builder, name, result_type, *args)


def _dot(builder, left, right, result_type, bits, widen_left):
    """Multiply numbers of `bits`, and add up those that share a lane of 32 bits."""
    per_lane = 32 // bits
    count = per_lane * result_type.count
    narrow = ir.VectorType(ir.IntType(bits), count)
    wide = ir.VectorType(llvm.INT32, count)
    left = widen_left(builder.bitcast(left, narrow), wide)
    right = builder.sext(builder.bitcast(right, narrow), wide)
    products = builder.mul(left, right)
    total = result_type(None)
    for first in range(per_lane):
        positions = result_type([llvm.INT32(i) for i in range(first, count, per_lane)])
        total = builder.add(total, builder.shuffle_vector(products, products, positions))
    return total
