"""Checks that a finished run's result still belongs to the images and weights that its settings name."""

from data_modules import DataModule
from data_modules.errors import DataNotFound
from mnorm.config.roles import setting
from mnorm.config.settings import Config, is_at_hand
from mnorm.runs.history import refuse_other_weights
from mnorm.runs.results import Result
from mnorm.runs.resuming import refuse_other_images


def refuse_other_inputs(data: DataModule, config: Config, result: Result) -> bool:
    """Returns whether the images were there to compare. A result can be read on a machine that lacks them."""
    refuse_other_weights(config, result.pretrained_sha256)
    paths = [path for key, path in config.flat().items() if setting(key).is_data_path and path is not None]
    has_new_path = config.has_other_data_path(result.config)
    if not has_new_path and not all(map(is_at_hand, paths)):
        return False
    data.read_as(result.protocol)
    try:
        data.protocol()
    except DataNotFound:
        if has_new_path:
            raise
        return False
    refuse_other_images(data, config, result.protocol)
    return True
