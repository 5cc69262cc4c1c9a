"""Writes, quantises and runs the ONNX graphs of any target."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harken.encoders.lstm import LstmBlock
from harken.errors import HarkenError
from harken.extras import require
from harken.pretrained.lora import merge_adapters
from harken.sequences import Padded

_LEAST_INT8_AGREEMENT = 0.8

Run = Callable[..., Sequence[Tensor]]
"""Gives the outputs of a graph, from its name and its inputs."""


class Graph(NamedTuple):
    function: Callable[..., tuple[Tensor, ...]]
    example: dict[str, Tensor]
    outputs: tuple[str, ...]
    free_axes: Mapping[str, tuple[int, ...]] = {}
    """Of the inputs that have others than their first."""
    metadata: Mapping[str, Any] = {}


class _Traced(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self.function(*inputs)


class _Lstm(nn.Module):
    """ONNX's own operator, which takes lengths. torch would trace the layer for one batch size."""

    def __init__(self, layer: nn.LSTM) -> None:
        super().__init__()
        self.size, self.directions = layer.hidden_size, 1 + layer.bidirectional
        # torch orders the gates input, forget, cell, output; ONNX input, output, forget, cell.
        inputs, hiddens, *biases = (
            torch.stack(pair).unflatten(1, (4, -1))[:, [0, 3, 1, 2]].flatten(1, 2)
            for pair in zip(*layer.all_weights, strict=True)
        )
        self.weights = nn.ParameterList([inputs, hiddens, torch.cat(biases, 1)])

    def forward(self, frames: Padded) -> Tensor:
        rows, width = frames.data.shape[:2]
        states = torch.onnx.ops.symbolic(
            "LSTM",
            [frames.data.transpose(0, 1), *self.weights, frames.lengths.clamp(min=1).int()],
            {"direction": "bidirectional" if self.directions == 2 else "forward", "hidden_size": self.size},
            dtype=frames.data.dtype,
            shape=(width, self.directions, rows, self.size),
        )
        return states.permute(2, 0, 1, 3).flatten(2)


def require_exporter() -> None:
    require("onnxscript._framework_apis.torch_2_11", "onnx")  # torch needs it, and 0.5 lacks it.
    require("onnxruntime", "onnx")


def prepare(model: nn.Module, whole: bool = True) -> None:
    """Afterwards the model is good only for tracing: on `whole` clips, or else a step at a time."""
    merge_adapters(model)
    for block in list(model.modules()):
        if whole and isinstance(block, LstmBlock):
            block.lstm = _Lstm(block.lstm)


def write_graph(model: nn.Module, graph: Graph, file: Path) -> None:
    axes = (graph.free_axes.get(name, (0,)) for name in graph.example)
    program: Any = torch.onnx.export(
        _Traced(model, graph.function).eval(),
        (tuple(graph.example.values()),),
        input_names=list(graph.example),
        output_names=graph.outputs,
        dynamic_shapes=(tuple(dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in axes),),
        verbose=False,
    )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    program.model.metadata_props.update({key: str(value) for key, value in graph.metadata.items()})
    program.save(file)


def quantize(file: Path) -> None:
    """Only the learned matrices: spectra span too wide a range, and int8 convolutions are slower."""
    quantization, onnx = require("onnxruntime.quantization", "onnx"), require("onnx", "onnx")
    graph = onnx.load(file)
    del graph.graph.value_info[:]  # The quantiser infers shapes anew, and trips over the exporter's.
    front_end = [node.name for node in graph.graph.node if any(x.endswith("filters") for x in node.input)]
    for stale in list(file.parent.glob(f"{file.name}*")):
        stale.unlink()
    # It logs to the root logger, which would get a handler of its own and repeat every later message.
    logging.root.addHandler(silent := logging.NullHandler())
    try:
        quantization.quantize_dynamic(
            graph,
            file,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            weight_type=quantization.QuantType.QUInt8,  # x86 kernels without VNNI overflow on signed weights.
            nodes_to_exclude=front_end,
        )
    finally:
        logging.root.removeHandler(silent)


def runner(folder: Path) -> Run:
    runtime, providers = require("onnxruntime", "onnx"), ["CPUExecutionProvider"]
    sessions = {x.stem: runtime.InferenceSession(x, providers=providers) for x in folder.glob("*.onnx")}

    def run(name: str, *inputs: Tensor) -> list[Tensor]:
        pairs = zip(sessions[name].get_inputs(), inputs, strict=True)
        feed = {slot.name: value.contiguous().numpy() for slot, value in pairs}
        return list(map(torch.from_numpy, sessions[name].run(None, feed)))

    return run


def require_same_classes(exported: list[Tensor], original: list[Tensor], num_classes: int) -> str:
    found, expected = (torch.cat(rows)[:, :num_classes].argmax(-1) for rows in (exported, original))
    share = float((found == expected).float().mean())
    if share < _LEAST_INT8_AGREEMENT:
        raise HarkenError(f"In int8 only {share:.0%} of the frames keep their best class. Leave --int8 out.")
    return f"In int8, {share:.1%} of the trial frames keep their best class. Score it on your own dev set."


@contextmanager
def quietly() -> Iterator[None]:
    """The exporter and the quantiser talk of their own internals."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
