"""The shared cluster's extender, which many tests restart with options of their own."""

import os

from gpuslice_cli.localcluster.processes import Process, python_module
from tests.forks import Forked


class ExtenderProcess(Process):
    """A start with more options, and the one that takes them away again, are forked.

    Any other restart is what a test is about, so it starts a new Python.
    """

    def __init__(self, running):
        super().__init__(running.name, running.command, running.log, running.environment)
        self._child, self._has_more_options = running._child, False

    def start(self, *more_arguments):
        had_more_options, self._has_more_options = self._has_more_options, bool(more_arguments)
        if not more_arguments and not had_more_options:
            super().start()
            return
        options = *self.command[len(python_module("extender")) :], *more_arguments
        words, files = ["gpuslice-extender", *options], [os.devnull, self.log, self.log]
        self._child = Forked("extender", words, os.environ | self.environment, files)
