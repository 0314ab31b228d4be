"""verl knows only accelerators. This plug-in, loaded by VERL_USE_EXTERNAL_MODULES, lets it send weights from a CPU."""

from types import SimpleNamespace

from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class Cpu(PlatformCUDA):
    device_name = "cpu"
    device_module = SimpleNamespace(synchronize=lambda: None, empty_cache=lambda: None)

    def is_ipc_supported(self):
        return False


set_platform(Cpu())
