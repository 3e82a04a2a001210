"""Prints everything that tells how a script was started."""

import atexit
import os
import pickle
import sys
import threading

import __main__

print(sys.argv, sys.path, __name__, __file__, __spec__, __package__, sorted(globals()))
print(vars(__main__) is globals(), input(), "jax" in sys.modules)
os.environ["JAX_ENABLE_X64"] = "1"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"

import jax  # noqa: E402


class Point:
    pass


@jax.jit
def square(x):
    return x * x


def after_the_main_thread():
    threading.main_thread().join()
    print("thread", square(0.2))


print(type(pickle.loads(pickle.dumps(Point()))), square(0.1).dtype, jax.device_count("cpu"))
atexit.register(lambda: print("atexit", square(0.3)))
threading.Thread(target=after_the_main_thread).start()
