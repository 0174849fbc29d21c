"""The kernel decorator, and intrinsics for the SIMD, bit count and prefetch instructions that numba does not expose."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from popbias_spark.kernels.compile_cache import create_kernel

# The number of floats in one SIMD vector.
SIMD_WIDTH = 8
# In edges. A cache miss takes about as long as processing this many edges.
PREFETCH_DISTANCE = 128


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a module-level function as a numba kernel, whose machine code is cached on disk.

    Kernels are single-threaded, because Spark allocates the cores, and they release the GIL.
    """
    return create_kernel(function)


class _VectorType(types.Type):
    """The numba type of a SIMD vector of SIMD_WIDTH floats."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"SimdVector({dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, SIMD_WIDTH))


def _emit_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data_pointer = context.make_array(array_type)(context, builder, array).data
    return builder.gep(data_pointer, [offset])


@intrinsic
def create_zero_vector(_typing_context: Any, array: Any) -> Any:
    """Return a vector of zeros with the dtype of `array`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return ir.Constant(context.get_value_type(signature.return_type), None)

    return _VectorType(array.dtype)(array), emit_code


@intrinsic
def load_vector(_typing_context: Any, array: Any, offset: Any) -> Any:
    """Return `array[offset : offset + SIMD_WIDTH]` as a vector, without a bounds check."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer_type = context.get_value_type(signature.return_type).as_pointer()
        element_pointer = _emit_element_pointer(context, builder, array, *arguments)
        return builder.load(builder.bitcast(element_pointer, pointer_type), align=4)

    return _VectorType(array.dtype)(array, types.intp), emit_code


@intrinsic
def store_vector(_typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to `array[offset : offset + SIMD_WIDTH]`, without a bounds check."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array_value, offset_value, vector_value = arguments
        element_pointer = _emit_element_pointer(context, builder, array, array_value, offset_value)
        builder.store(vector_value, builder.bitcast(element_pointer, vector_value.type.as_pointer()), align=4)

    return types.void(array, types.intp, vector), emit_code


@intrinsic
def add_scaled_vector(_typing_context: Any, total: Any, vector: Any, weight: Any) -> Any:
    """Return `total + weight * vector`, as a fused multiply-add where the CPU has one."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total_value, vector_value, weight_value = arguments
        weights = ir.Constant(total_value.type, ir.Undefined)
        for lane in range(SIMD_WIDTH):
            weights = builder.insert_element(weights, weight_value, ir.IntType(32)(lane))
        product = builder.fmul(weights, vector_value, flags=["contract"])
        return builder.fadd(total_value, product, flags=["contract"])

    return total(total, vector, total.dtype), emit_code


@intrinsic
def add_vector_product(_typing_context: Any, total: Any, first: Any, second: Any) -> Any:
    """Return `total + first * second`, lane by lane."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total_value, first_value, second_value = arguments
        product = builder.fmul(first_value, second_value, flags=["contract"])
        return builder.fadd(total_value, product, flags=["contract"])

    return total(total, first, second), emit_code


@intrinsic
def sum_lanes(_typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`, by a tree reduction."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        [total] = arguments
        mask_type = ir.VectorType(ir.IntType(32), SIMD_WIDTH)
        for level in range(1, SIMD_WIDTH.bit_length()):
            partner_lanes = ir.Constant(mask_type, [lane ^ (SIMD_WIDTH >> level) for lane in range(SIMD_WIDTH)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, partner_lanes))
        return builder.extract_element(total, ir.IntType(32)(0))

    return vector.dtype(vector), emit_code


@intrinsic
def count_set_bits(_typing_context: Any, word: Any) -> Any:
    """Return the population count of the uint64 `word`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), emit_code


@intrinsic
def prefetch(_typing_context: Any, array: Any, offset: Any) -> Any:
    """Prefetch `array[offset]` into the CPU cache. An out-of-bounds `offset` is safe."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        int32 = ir.IntType(32)
        byte_pointer = ir.IntType(8).as_pointer()
        function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], function_type)
        address = builder.bitcast(_emit_element_pointer(context, builder, array, *arguments), byte_pointer)
        # The constants mean: read access, maximum locality, data cache.
        builder.call(function, [address, int32(0), int32(3), int32(1)])

    return types.void(array, types.intp), emit_code
