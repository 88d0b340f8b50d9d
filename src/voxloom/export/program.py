"""Tracing a network, planning included, for any number of rows."""

import itertools
import operator
from collections.abc import Container
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from voxloom.export.interface import Interface
from voxloom.runtime.torch_internals import BatchNormBase, DropoutBase

_ANY_CLOUD = "An exported network must do the same steps for any cloud. Move that decision out of the module."


def to_program(module: nn.Module, example: Any) -> ExportedProgram:
    """Export a network for inference, on any cloud and any device. Save the result with `torch.export.save`.

    Args:
        module: In eval mode. Its layers may be those of `vl.nn`, of the spconv and MinkowskiEngine drop-ins, or
            PyTorch's own.
        example: The module's argument, or a tuple of them. Rows and clouds are left free, but a `shape` or
            `batch_size` that it states is fixed.

    Returns:
        A program in which each sparse tensor is three tensors: `features`, and int32 `coords` and `batch`. Plain
        tensors stay themselves. It returns a tuple, likewise.

    Raises:
        NotImplementedError: If the module calls an operator that cannot be exported.
        ValueError: If what it does depends on a row count or on the data.
    """
    return trace("to_program", module, Interface("to_program", module, example))


def trace(caller: str, module: nn.Module, interface: Interface) -> ExportedProgram:
    for name, layer in module.named_modules():
        if layer.training and isinstance(layer, (BatchNormBase, DropoutBase)):
            raise ValueError(f"{caller}: {name or 'the module'} is in training mode. Call module.eval() first.")
    lengths = {name: len(tensor) for name, tensor in interface.inputs.items() if tensor.ndim}
    cloud = interface.sparse or [name for name in lengths if lengths[name] == max(lengths.values())]
    program = _export(caller, module, interface, lengths)
    if guarded := _guarded_rows(program, interface):
        for name in set(guarded) & set(cloud):
            raise ValueError(f"{caller}: the module branches on a row count: {guarded[name]}. {_ANY_CLOUD}")
        program = _export(caller, module, interface, lengths.keys() - guarded.keys())  # such as a pose that is sliced
    if fixed := [name for name in cloud if name not in free_rows(program, interface)]:
        raise ValueError(
            f"{caller}: the module works only for the rows that the example has in {fixed[0]}. "
            "Write x.shape[0] in place of len(x), and give an example of two or more rows."
        )
    _drop_idle_checks(program)
    _flatten_state(program)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # the user's folders and source
    return program


def _export(caller: str, module: nn.Module, interface: Interface, free: Container[str]) -> ExportedProgram:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # slow to import

    inputs = tuple(_stand_in(tensor, name in interface.sparse) for name, tensor in interface.inputs.items())
    shapes = tuple({0: Dim.AUTO} if name in free else None for name in interface.inputs)
    try:
        with torch.no_grad():
            return torch.export.export(interface.around(module), inputs, dynamic_shapes=shapes, strict=False)
    except GuardOnDataDependentSymNode as error:
        raise ValueError(
            f"{caller}: the module reads a row count or a tensor's value in Python, as shown above. {_ANY_CLOUD}"
        ) from error


def _stand_in(tensor: torch.Tensor, sparse: bool) -> torch.Tensor:
    """A saved program holds its example, which should not be the user's data. PyTorch fixes sizes of 0 and 1."""
    return tensor.new_zeros((max(len(tensor), 2), *tensor.shape[1:]) if sparse else tensor.shape)


def _drop_idle_checks(program: ExportedProgram) -> None:
    """PyTorch asserts that each size is 0 or more, and that casts meet the types it saw. A GPU would wait for that."""
    graph, aten = program.graph, torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        check: Any = node.args[0]
        if check.target is operator.ge and check.args[1] == 0 and check.args[0].target is aten.sym_size.int:
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    for node in reversed(graph.nodes):
        if not node.users and node.target in (operator.ge, operator.getitem, aten.sym_size.int):
            graph.erase_node(node)
    program.graph_module.recompile()


def _flatten_state(program: ExportedProgram) -> None:
    """Keep all weights on the root. Each call looks every one up by its path, which takes longer than a GPU's work."""
    state, weights = program.state_dict, dict(program.state_dict)
    state.clear()
    for spec in program.graph_signature.input_specs:
        if spec.target in weights:
            state[spec.arg.name], spec.target = weights[spec.target], spec.arg.name


def free_rows(program: ExportedProgram, interface: Interface) -> dict[str, Any]:
    """The inputs whose first axis may have any length, with that symbolic length."""
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")][-len(interface.inputs) :]
    rows = {name: value.shape[0] for name, value in zip(interface.inputs, values) if value.ndim}
    return {name: size for name, size in rows.items() if isinstance(size, torch.SymInt) and size.node.expr.free_symbols}


def _guarded_rows(program: ExportedProgram, interface: Interface) -> dict[str, str]:
    """The inputs on whose length the module branched, and where. PyTorch follows the example, and notes a guard."""
    return {
        name: str(guard.sloc)
        for name, size in free_rows(program, interface).items()
        for guard in size.node.shape_env.guards
        if _may_fail(size.node.shape_env.replace(guard.expr), size.node.expr)
    }


def _may_fail(condition: Any, size: Any) -> bool:
    """Whether a SymPy condition on a size fails somewhere near its own numbers. PyTorch notes some that never do."""
    if not condition.free_symbols & size.free_symbols:
        return False
    numbers = [abs(int(atom)) for atom in condition.atoms() if atom.is_Integer]
    trials = {max(number + step, 2) for number in (2, 2**20, *numbers) for step in (-1, 0, 1)}
    choices = itertools.product(*[[(symbol, trial) for trial in trials] for symbol in condition.free_symbols])
    return not all(map(condition.subs, choices))
