"""Records the experts that each token of a step goes to, for a trainer who replays them."""

from collections.abc import Callable

from tokenmill.core.errors import ConfigError
from tokenmill.core.step import Step
from tokenmill.kernels.transfer import download
from tokenmill.models.base import Model
from tokenmill.models.decoder import Decoder


class RouteRecorder:
    def __init__(self, model: Model, max_step_tokens: int) -> None:
        if not isinstance(model, Decoder) or not model.routing:
            raise ConfigError("enable_return_routed_experts needs a built-in family with experts. Leave it out.")
        self.shape = model.spec.num_layers, model.routing.top_k, model.routing.num_experts
        self.recorded = model.record_routes(max_step_tokens)

    def launch(self, step: Step) -> Callable[[], bytes]:
        """Call the result once the device has caught up."""
        routes = download(self.recorded[: sum(step.counts)].short())
        return lambda: routes.numpy().tobytes()
