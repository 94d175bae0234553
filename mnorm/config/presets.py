# MOVED
from mnorm.config.files import PRESETS as PRESETS
from mnorm.config.files import SWEEPS as SWEEPS
from mnorm.config.files import find_config as find_config
from mnorm.config.files import find_sweep as find_sweep
from mnorm.config.files import presets as presets
from mnorm.config.files import read_with_bases as read_with_bases
from mnorm.config.files import written_settings as written_settings
