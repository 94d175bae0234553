# MOVED
from data_modules.sampling.meta_dataset import draw_episode as draw_episode
from data_modules.sampling.meta_dataset import usable_groups as usable_groups
