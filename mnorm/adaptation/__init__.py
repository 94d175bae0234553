"""Adapts any trained classifier to a new site, from a few unlabelled images and without training.

It works on plain modules and tensors. The steps, each a file: `layers` finds where the network can be corrected,
`source` measures what is normal there, `correction` moves the site's moments toward that, `verdict` decides whether to
keep the result, and `labelling` uses a few labels if there are any.
"""
