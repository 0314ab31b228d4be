"""A runner, and this rank's part in the calls that reach it between steps."""

import traceback

import msgspec

from tokenmill.core.calls import (
    Action,
    CheckWeights,
    FinishUpdate,
    JoinTrainer,
    LeaveTrainer,
    LoadWeights,
    Outcome,
    RunOnWorkers,
    Sleep,
    StartProfile,
    StartUpdate,
    StopProfile,
    Wake,
)
from tokenmill.core.config import EngineConfig, EngineInfo
from tokenmill.core.errors import ConfigError, is_out_of_memory
from tokenmill.core.log import logger
from tokenmill.worker.profiler import Profiler
from tokenmill.worker.runner import Runner
from tokenmill.worker.training.extension import Extension
from tokenmill.worker.training.sleep import Sleeper
from tokenmill.worker.training.updates import Updater


class Worker:
    def __init__(
        self, config: EngineConfig, rank: int, runner: Runner, info: EngineInfo, updater: Updater, sleeper: Sleeper
    ) -> None:
        self.runner = runner
        self.info = info
        self.profiler = Profiler(config, rank, runner.has_gpu)
        self._updater = updater
        self._sleeper = sleeper
        self._extension = Extension(config, info, rank, runner, updater, sleeper)

    def carry_out(self, action: Action) -> Outcome:
        """A call that fails leaves the worker running. The engine decides what may still be served."""
        if isinstance(action, StartProfile | StopProfile):
            return Outcome(error=self.profiler.obey(action))
        outcome = Outcome()
        try:
            self._carry_out(action, outcome)
        except ConfigError as error:
            logger.error("A call was refused. %s", error)  # a trainer that is still sending may never ask why
            outcome.error = str(error)
            outcome.is_callers_fault = True
        except Exception as error:
            logger.exception("A call failed.")
            advice = " Free memory on the device, and call again." if is_out_of_memory(error) else ""
            outcome.error = "".join(traceback.format_exception_only(error)).strip() + advice
        self.runner.drain()  # the caller may now reuse what it has sent
        outcome.written += self._updater.take_written()
        outcome.awaited = self._updater.awaited()
        return outcome

    def _carry_out(self, action: Action, outcome: Outcome) -> None:
        match action:
            case Sleep():
                outcome.written = self._sleeper.sleep(action)
            case Wake():
                self._sleeper.wake(action.memory)
            case StartUpdate():
                self._updater.forget_pieces()
            case FinishUpdate():
                self._updater.check_ties()
            case CheckWeights():
                self._updater.check(action.weights)
            case LoadWeights():
                self._updater.load(action)
            case JoinTrainer():
                self._updater.join(action)
            case LeaveTrainer():
                self._updater.leave()
            case RunOnWorkers():
                arguments, keywords = msgspec.msgpack.decode(action.arguments)
                result, outcome.patches_model = self._extension.run(action.method, arguments, keywords)
                outcome.results = [result]
                self._updater.check_ties()
