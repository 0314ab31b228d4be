"""The path by which colocated trainers reach vLLM's model. Here it ends in calls to the engine, wherever that runs."""

from types import SimpleNamespace

from tokenmill.api.training import TrainerCalls


def as_model_executor(calls: TrainerCalls) -> SimpleNamespace:
    model = SimpleNamespace(load_weights=calls.load_weights)
    model_runner = SimpleNamespace(model=model, reload_weights=calls.reload_weights)
    driver_worker = SimpleNamespace(model_runner=model_runner)
    return SimpleNamespace(driver_worker=driver_worker, collective_rpc=calls.collective_rpc)
