# MOVED
from mnorm.config.components import seeded_globally as seeded_globally
