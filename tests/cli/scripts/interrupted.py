"""Gets a signal in the middle of an audit, which runs the callback for a second time."""

import os
import signal
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp


class Late(Exception):
    pass


def signalling(signum):
    runs = []

    def callback(x):
        runs.append(x)
        if len(runs) == 2:
            os.kill(os.getpid(), signum)
        return x

    return lambda x: jax.pure_callback(callback, jax.typeof(x), x)


@partial(jax.jit, donate_argnums=0)
def donates(x):
    return signalling(signal.SIGINT)(x) + 1


@jax.jit
def keeps(x):
    return signalling(signal.SIGALRM)(x) + 1


@partial(jax.jit, donate_argnums=0)
def ticks(x):
    return signalling(signal.SIGUSR1)(x) + 1


@jax.jit
def terminated(x):
    return signalling(signal.SIGTERM)(x) + 1


def late(*_):
    raise Late


def save_and_die(*_):
    print("handled", flush=True)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


print(signal.getsignal(signal.SIGINT).__name__, repr(signal.getsignal(signal.SIGTERM)))
signal.signal(signal.SIGALRM, late)
signal.signal(signal.SIGUSR1, lambda *_: print("tick", x.tolist(), jnp.ones(1).dtype))
x = jnp.zeros(1)
try:
    x = donates(x)
    time.sleep(100)
except KeyboardInterrupt:
    print("saved", x.tolist())
try:
    keeps(x)
except Late:
    print("stopped")
for _ in range(2):
    x = ticks(x)
if sys.argv[1:]:
    signal.signal(signal.SIGTERM, save_and_die)
sys.stdout.flush()
terminated(x)
print("survived")
