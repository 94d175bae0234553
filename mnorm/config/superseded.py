# MOVED
def release_of(*_):
    return None
