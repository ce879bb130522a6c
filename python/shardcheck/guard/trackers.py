"""Experiment trackers, switched off: a steered run's curves would look like those of a real one."""

import functools
import inspect
import os
from types import ModuleType
from typing import Any

from ..inject.imports import after_import


def _force(name: str, forced: dict[str, object], module: ModuleType) -> None:
    """Override arguments of a function, since what the program passes beats the environment."""
    *owners, attribute = name.split(".")
    try:
        owner = functools.reduce(getattr, owners, module)
        original = getattr(owner, attribute)
    except AttributeError:  # another version of the library
        return
    signature = inspect.signature(original)

    @functools.wraps(original)
    def function(*args: Any, **options: Any) -> Any:
        positional = list(signature.parameters)[: len(args)]
        args = (
            tuple(forced.get(name, value) for name, value in zip(positional, args, strict=False))
            + args[len(positional) :]
        )
        return original(*args, **options | {name: value for name, value in forced.items() if name not in positional})

    is_class_method = inspect.isclass(owner) and inspect.ismethod(original)
    setattr(owner, attribute, staticmethod(function) if is_class_method else function)


def _take_offline(clearml: Any) -> None:
    clearml.Task.set_offline(True)
    clearml.Task.set_offline = staticmethod(lambda *_, **__: None)


def _skip_update_check(updates: Any) -> None:
    """ClearML calls its makers' server even when it is offline."""
    for name in ("check_new_package_available", "get_version_from_updates_server"):
        setattr(updates.CheckPackageUpdates, name, staticmethod(lambda *_, **__: None))


def silence(scratch: str) -> None:
    folder = os.path.join(scratch, "trackers")
    mlflow_store = "file://" + os.path.join(folder, "mlflow")
    os.environ.update(
        WANDB_MODE="disabled",
        WANDB_ERROR_REPORTING="false",
        MLFLOW_TRACKING_URI=mlflow_store,
        MLFLOW_ALLOW_FILE_STORE="true",
        MLFLOW_DISABLE_TELEMETRY="true",
        COMET_START_ONLINE="0",
        COMET_DISABLE_AUTO_LOGGING="1",
        COMET_AUTO_LOG_ENV_DETAILS="false",  # it would probe for a cloud, even offline
        COMET_ERROR_TRACKING_ENABLE="false",
        COMET_OFFLINE_DIRECTORY=scratch,
        ORT_DISABLE_TELEMETRY="1",
        NEPTUNE_MODE="debug",
        CLEARML_OFFLINE_MODE="1",
    )
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # they name things on the user's server
        os.environ.pop(name, None)
    forced: tuple[tuple[str, str, dict[str, object]], ...] = (
        ("wandb", "init", {"mode": "disabled"}),
        ("mlflow.tracking._tracking_service.registry", "TrackingStoreRegistry.get_store", {"store_uri": mlflow_store}),
        (
            "mlflow.tracking._model_registry.registry",
            "ModelRegistryStoreRegistry.get_store",
            {"store_uri": mlflow_store},
        ),
        ("comet_ml", "Experiment.__init__", {"disabled": True}),
        ("comet_ml", "start", {"online": False}),
        ("neptune", "Run.__init__", {"mode": "debug"}),
        ("neptune_scale", "Run.__init__", {"mode": "disabled"}),
        ("torch.utils.tensorboard.writer", "FileWriter.__init__", {"log_dir": os.path.join(folder, "tensorboard")}),
        ("tensorboardX.writer", "FileWriter.__init__", {"logdir": os.path.join(folder, "tensorboard")}),
    )
    for module, name, arguments in forced:
        after_import(module, functools.partial(_force, name, arguments))
    after_import("clearml", _take_offline)
    after_import("clearml.utilities.check_updates", _skip_update_check)
