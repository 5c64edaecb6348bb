"""Launches a simulated graph in parts, as the library does one with assumptions and pauses."""

import ctypes
import importlib


class Parts:
    def __init__(self, graph):
        self.graph, self.failed = graph, -1
        self.pauses = [number for number, (_, assumed) in enumerate(graph.stops) if not assumed]
        self._checks = [number for number, (_, assumed) in enumerate(graph.stops) if assumed]

    def run(self, index):
        """Runs the part that follows that many pauses."""
        bounds = [-1, *self.pauses, len(self.graph.stops)]
        self._run_between(bounds[index], bounds[index + 1])

    def check(self):
        if self._checks:
            self._run_between(-1, self._checks[-1])
            self._undo()

    def _run_between(self, first, last):
        """From one stop to another, by their numbers. The graph's two ends count as stops."""
        stops = [*self.graph.stops, (len(self.graph.nodes), None), (0, None)]
        self.failed = -1
        for number in range(first + 1, last + 1):
            position, assumed = stops[number]
            self.graph.run(stops[number - 1][0], position)
            if assumed and ctypes.string_at(assumed[0], len(assumed[1])) != assumed[1]:
                self.failed = self._checks.index(number)
                self._undo()
                raise importlib.import_module("megaaot").MissError("an assumption doesn't hold")

    def _undo(self):
        for copy in self.graph.undo:
            ctypes.memmove(*copy)
