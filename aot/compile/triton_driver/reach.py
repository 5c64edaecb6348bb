"""Finds which of a kernel's pointers it may write through, by following them in Triton's IR."""

import importlib
import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# From aot/prototype/prototype.h.
REACH_UNKNOWN, REACH_NOTHING, REACH_READS, REACH_WRITES = range(4)
DECLARED_ACCUMULATES, DECLARED_NEVER_READ = 8, 16

# Each of these reads or writes through its first operand.
READERS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
WRITERS = {"tt.store", "tt.atomic_rmw", "tt.atomic_cas"}
WRITERS |= {"tt.descriptor_store", "tt.descriptor_reduce", "tt.descriptor_scatter"}
# The results of these, and of `arith`, point where their operands do.
CARRIERS = {
    f"tt.{name}"
    for name in (
        *("addptr", "advance", "make_tensor_ptr", "make_tensor_descriptor", "bitcast"),
        *("ptr_to_int", "int_to_ptr", "splat", "unsplat", "broadcast", "expand_dims", "reshape"),
        *("trans", "cat", "join", "split", "gather"),
    )
}
HARMLESS = {"arith.cmpi", "tt.print", "tt.assert"}
# The result of each of these has its operands as terms.
SUMS = {f"arith.{name}" for name in ("addf", "addi", "subf", "subi", "extf", "truncf")}


@dataclass
class Operation:
    name: str
    operands: list[int]
    results: list[int]
    regions: list[int]
    within: int  # the region that holds it
    symbol: str | None  # of a function, or of the one that it calls


class Flow:
    """Where each value of a module can go, and what is done with it. Values go by their ids."""

    def __init__(self, module: Any) -> None:
        self.has_exchange = "tt.atomic_rmw exch" in str(module)
        self.operations: list[Operation] = []
        # For each region, the arguments of each of its blocks, the entry's first.
        self.blocks: dict[int, dict[int, list[int]]] = defaultdict(dict)
        module.walk(self.add)
        self.owners = {region: each for each in self.operations for region in each.regions}
        self.functions = {each.symbol: each for each in self.operations if each.name == "tt.func"}
        self.makers = {result: each for each in self.operations for result in each.results}
        self.successors: dict[int, set[int]] = defaultdict(set)
        self.sources: dict[int, set[int]] = defaultdict(set)  # of what a loop or a branch gives
        self.uses: dict[int, set[int]] = defaultdict(set)
        for operation in self.operations:
            if not self.follow_control(operation):
                self.follow_data(operation)

    def add(self, operation: Any) -> None:
        block, name = operation.get_block(), operation.get_name()
        if block is None:
            return
        within = block.get_parent().id()
        arguments = [block.get_argument(i).id() for i in range(block.get_num_arguments())]
        self.blocks[within][block.id()] = arguments
        self.operations.append(
            Operation(
                name,
                [operation.get_operand(i).id() for i in range(operation.get_num_operands())],
                [operation.get_result(i).id() for i in range(operation.get_num_results())],
                [operation.get_region(i).id() for i in range(operation.get_num_regions())],
                within,
                operation.get_flat_symbol_ref_attr("callee") or operation.get_str_attr("sym_name"),
            )
        )

    def entry(self, operation: Operation, region: int = 0) -> list[int]:
        return next(iter(self.blocks[operation.regions[region]].values()))

    def pair(self, sources: Iterable[int], targets: Iterable[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.successors[source].add(target)
            self.sources[target].add(source)

    def follow_control(self, operation: Operation) -> bool:
        """Pairs values one to one, since one loop may carry pointers to inputs and outputs."""
        name, operands = operation.name, operation.operands
        owner = self.owners.get(operation.within)
        if name == "scf.for":  # its bounds and step come first, and its counter
            self.pair(operands[3:], self.entry(operation)[1:])
            self.pair(operands[3:], operation.results)
        elif name == "scf.while":
            self.pair(operands, self.entry(operation))
        elif name == "scf.condition" and owner:
            self.pair(operands[1:], self.entry(owner, 1))
            self.pair(operands[1:], owner.results)
        elif name == "scf.yield" and owner:
            if owner.name == "scf.for":
                self.pair(operands, self.entry(owner)[1:])
            self.pair(operands, self.entry(owner) if owner.name == "scf.while" else owner.results)
        elif name == "tt.call":
            self.pair(operands, self.entry(self.functions[operation.symbol]))
        elif name == "tt.return" and owner:
            for call in self.operations:
                if call.name == "tt.call" and call.symbol == owner.symbol:
                    self.pair(operands, call.results)
        elif name in ("cf.br", "cf.cond_br"):  # Python isn't told which block they go to
            for arguments in list(self.blocks[operation.within].values())[1:]:
                for operand in operands:
                    self.successors[operand].update(arguments)
        else:
            return name == "scf.if"
        return True

    def follow_data(self, operation: Operation) -> None:
        name = operation.name
        for index, operand in enumerate(operation.operands if name not in HARMLESS else []):
            if name in CARRIERS or name.startswith("arith."):
                self.successors[operand].update(operation.results)
            elif index == 0 and name in READERS | WRITERS:
                self.uses[operand].add(REACH_READS if name in READERS else REACH_WRITES)
            else:  # such as inline assembly, or a store of the pointer itself
                self.uses[operand].add(REACH_UNKNOWN)

    def derived_from(self, parameter: int) -> set[int]:
        seen, left = {parameter}, [parameter]
        while left:
            new = self.successors[left.pop()] - seen
            seen |= new
            left += new
        return seen

    def terms_of(self, value: int) -> list[int]:
        maker = self.makers.get(value)
        if maker and maker.name == "tt.dot":
            return maker.operands[2:3]
        return maker.operands if maker and maker.name in SUMS else []

    def has_term_from(self, value: int, addresses: set[int], mask: list[int]) -> bool:
        """Whether a load from there is a term of the value, on every path. One with another mask
        may not count. Because of loops, each value has one until it is shown not to."""

        def has_one(each: int) -> bool:
            maker = self.makers.get(each)
            if maker and maker.name == "tt.load":
                return maker.operands[0] in addresses and maker.operands[1:2] in ([], mask)
            if self.sources[each]:
                return self.sources[each] <= having
            return not having.isdisjoint(self.terms_of(each))

        having, left = {value}, [value]
        while left:
            each = left.pop()
            new = {*self.sources[each], *self.terms_of(each)} - having
            having |= new
            left += new
        while lacking := {each for each in having if not has_one(each)}:
            having -= lacking
        return value in having

    def accumulates(self, write: Operation, addresses: set[int]) -> bool:
        if write.name == "tt.store":
            return self.has_term_from(write.operands[1], addresses, write.operands[2:])
        return write.name == "tt.atomic_rmw" and not self.has_exchange

    def flags(self, own: set[int], shared: set[int]) -> int:
        """For a pointer that is written, and whose every use is known."""
        accesses = [
            each
            for each in self.operations
            if each.name in READERS | WRITERS and each.operands[0] in own
        ]
        if all(self.accumulates(each, own - shared) for each in accesses if each.name in WRITERS):
            return DECLARED_ACCUMULATES
        is_never_read = all(each.name in ("tt.store", "tt.descriptor_store") for each in accesses)
        return DECLARED_NEVER_READ if is_never_read else 0

    def reach(self, parameter: int, pointers: list[int]) -> tuple[int, int]:
        """The reach and the flags of its Declaration."""
        own = self.derived_from(parameter)
        shared = set().union(*(self.derived_from(each) for each in pointers if each != parameter))
        uses = set().union(*(self.uses[value] for value in own - shared))
        # A store through one of two pointers, as after tl.where, isn't known to be through this.
        for value in own & shared:
            uses |= {REACH_UNKNOWN if use == REACH_WRITES else use for use in self.uses[value]}
        order = (REACH_WRITES, REACH_UNKNOWN, REACH_READS)
        reach = next((use for use in order if use in uses), REACH_NOTHING)
        is_certain = reach == REACH_WRITES and REACH_UNKNOWN not in uses
        return reach, self.flags(own, shared) if is_certain else 0


def reach_of_parameters(
    triton: Any, kernel: Any, are_pointers: list[bool], folder: str
) -> list[tuple[int, int]]:
    """For each of a compiled kernel's parameters that isn't a constant."""
    ir = importlib.import_module("triton._C.libtriton").ir
    context, path = ir.context(), Path(folder, "kernel.ttir")
    ir.load_dialects(context)
    triton.compiler.make_backend(kernel.metadata.target).load_dialects(context)
    path.write_text(kernel.asm["ttir"])
    module = ir.parse_mlir_module(str(path), context)
    flow = Flow(module)
    parameters = flow.entry(flow.functions[module.get_entry_func_name()])
    pointers = list(itertools.compress(parameters, are_pointers))
    return [flow.reach(parameter, pointers) for parameter in parameters]
