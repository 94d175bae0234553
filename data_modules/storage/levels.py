# MOVED
from data_modules.storage.pixel_scale import fit_pixels as fit_pixels
