"""The three convolution operations, as cuDNN descriptors."""

import math
from dataclasses import dataclass
from typing import Literal

from pycudnn.cudnn.descriptor import Descriptor
from pycudnn.cudnn.enums import CROSS_CORRELATION, PROPAGATE_NAN, Attr, Data, Kind, Pointwise, Type
from pycudnn.layout import Shape, channels_last

Operation = Literal["forward", "backward_data", "backward_filter"]
#: What may follow a forward pass in the same kernel, in this order: adding a tensor, adding a bias, and a ReLU.
EPILOGUE = ("add", "bias", "relu")

#: Tensor-core engines need 16 bytes, and more unlocks nothing.
ALIGNMENT = 16

DATA_TYPES = {"float64": Data.DOUBLE, "float32": Data.FLOAT, "float16": Data.HALF, "bfloat16": Data.BFLOAT16}

#: Each operation's descriptor, the prefix of its attributes, and its names for input, filter and output.
_OPERATIONS = {
    "forward": (Kind.OPERATION_CONVOLUTION_FORWARD, "FORWARD", ("X", "W", "Y")),
    "backward_data": (Kind.OPERATION_CONVOLUTION_BACKWARD_DATA, "BWD_DATA", ("DX", "W", "DY")),
    "backward_filter": (Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER, "BWD_FILTER", ("X", "DW", "DY")),
}


@dataclass(frozen=True)
class Problem:
    """One pass of a convolution over packed, aligned, channels-last tensors.

    `input` and `output` are named for the forward pass, whatever the operation. Shapes are
    (N, C, spatial...), and the filter's is (output planes, input planes / groups, spatial...).
    """

    operation: Operation
    dtype: str
    input: Shape
    filter: Shape
    output: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    #: Some of `EPILOGUE`.
    epilogue: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in "input", "filter", "output", "stride", "padding", "dilation":  # NumPy's integers print otherwise
            object.__setattr__(self, name, tuple(map(int, getattr(self, name))))

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        return self.input, self.filter, self.output

    @property
    def addends(self) -> tuple[Shape, ...]:
        """The shapes of what the epilogue adds to the output."""
        shapes = {"add": self.output, "bias": (1, self.output[1], *[1] * len(self.stride))}
        return tuple(shapes[step] for step in self.epilogue if step in shapes)

    @property
    def written(self) -> int:
        """Which of `shapes` is the result's."""
        return ("backward_data", "backward_filter", "forward").index(self.operation)

    @property
    def strides(self) -> tuple[Shape, ...]:
        """Of each tensor, in elements. Operands of any other layout or alignment are repacked."""
        return tuple(map(channels_last, self.shapes))

    @property
    def alignment(self) -> int:
        return ALIGNMENT

    @property
    def groups(self) -> int:
        return self.input[1] // self.filter[1]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output) * math.prod(self.filter[1:])

    def __str__(self) -> str:
        names = ("input", "filter", "stride", "padding", "dilation")
        sizes = ", ".join(f"{name} {'x'.join(map(str, getattr(self, name)))}" for name in names)
        return (
            f"convolution {' + '.join((self.operation, *self.epilogue))} in {self.dtype}, {sizes}, groups {self.groups}"
        )


def describe(problem: Problem) -> list[Descriptor]:
    """The operations, which overwrite their result. Input, filter, output and addends have the ids from 0 up."""
    double = problem.dtype == "float64"
    arithmetic = Data.DOUBLE if double else Data.FLOAT
    convolution = (
        Descriptor(Kind.CONVOLUTION)
        .set(Attr.CONVOLUTION_COMP_TYPE, Type.DATA_TYPE, arithmetic)
        .set(Attr.CONVOLUTION_CONV_MODE, Type.CONVOLUTION_MODE, CROSS_CORRELATION)
        .set(Attr.CONVOLUTION_SPATIAL_DIMS, Type.INT64, len(problem.stride))
        .set(Attr.CONVOLUTION_FILTER_STRIDES, Type.INT64, *problem.stride)
        .set(Attr.CONVOLUTION_PRE_PADDINGS, Type.INT64, *problem.padding)
        .set(Attr.CONVOLUTION_POST_PADDINGS, Type.INT64, *problem.padding)
        .set(Attr.CONVOLUTION_DILATIONS, Type.INT64, *problem.dilation)
        .finalize()
    )
    kind, prefix, roles = _OPERATIONS[problem.operation]

    def attribute(name: str) -> Attr:
        return Attr[f"OPERATION_CONVOLUTION_{prefix}_{name}"]

    shapes = (*problem.shapes, *problem.addends)
    x, w, y, *addends = (_tensor(number, shape, DATA_TYPES[problem.dtype]) for number, shape in enumerate(shapes))
    between = range(len(shapes), len(shapes) + len(problem.epilogue))
    results = [*(_tensor(number, problem.output, arithmetic, virtual=True) for number in between), y]
    operation = Descriptor(kind).link(attribute("CONV_DESC"), convolution)
    for role, tensor in zip(roles, (x, w, results[0])):
        operation.link(attribute(role), tensor)
    scalar = Type.DOUBLE if double else Type.FLOAT
    operation.set(attribute("ALPHA"), scalar, 1.0).set(attribute("BETA"), scalar, 0.0).finalize()
    steps = zip(results, results[1:], [*addends, None])
    return [operation, *(_pointwise(*step, arithmetic) for step in steps)]


def _pointwise(x: Descriptor, y: Descriptor, addend: Descriptor | None, arithmetic: Data) -> Descriptor:
    """y = x + addend, or with no addend its ReLU."""
    how = Descriptor(Kind.POINTWISE).set(Attr.POINTWISE_MATH_PREC, Type.DATA_TYPE, arithmetic)
    how.set(Attr.POINTWISE_MODE, Type.POINTWISE_MODE, Pointwise.RELU_FWD if addend is None else Pointwise.ADD)
    how.set(Attr.POINTWISE_NAN_PROPAGATION, Type.NAN_PROPOGATION, PROPAGATE_NAN)
    operation = Descriptor(Kind.OPERATION_POINTWISE).link(Attr.OPERATION_POINTWISE_PW_DESCRIPTOR, how.finalize())
    operation.link(Attr.OPERATION_POINTWISE_XDESC, x).link(Attr.OPERATION_POINTWISE_YDESC, y)
    if addend is not None:
        operation.link(Attr.OPERATION_POINTWISE_BDESC, addend)
    return operation.finalize()


def _tensor(number: int, shape: Shape, data: Data, virtual: bool = False) -> Descriptor:
    return (
        Descriptor(Kind.TENSOR)
        .set(Attr.TENSOR_UNIQUE_ID, Type.INT64, number)
        .set(Attr.TENSOR_DATA_TYPE, Type.DATA_TYPE, data)
        .set(Attr.TENSOR_BYTE_ALIGNMENT, Type.INT64, ALIGNMENT)
        .set(Attr.TENSOR_DIMENSIONS, Type.INT64, *shape)
        .set(Attr.TENSOR_STRIDES, Type.INT64, *channels_last(shape))
        .set(Attr.TENSOR_IS_VIRTUAL, Type.BOOLEAN, virtual)
        .finalize()
    )
