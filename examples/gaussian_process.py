"""A Gaussian process whose kernel matrix is too ill-conditioned for float32."""

import jax
import jax.numpy as jnp

import lastbit as lb


def negative_log_likelihood(log_length, x, y):
    distances = (x[:, None] - x) / jnp.exp(log_length)
    kernel = jnp.exp(-(distances**2) / 2) + 2.0**-27 * jnp.eye(len(x), dtype=x.dtype)
    factor = jnp.linalg.cholesky(kernel)
    weights = jax.scipy.linalg.cho_solve((factor, True), y)
    return y @ weights / 2 + jnp.log(jnp.diag(factor)).sum()


def main():
    x = jnp.linspace(0, 4, 40)
    arguments = jnp.float32(0), x, jnp.sin(2 * x)
    loss = jax.value_and_grad(negative_log_likelihood)
    results = {"float32": jax.jit(loss)(*arguments), "pairs": lb.doubledouble(loss)(*arguments)}
    with jax.enable_x64(True):
        results["float64"] = jax.device_get(jax.jit(loss)(*map(jnp.float64, arguments)))
    for name, (value, slope) in results.items():
        print(f"{name:8} loss {value:12.4f}   gradient {slope:10.4f}")
    return results


if __name__ == "__main__":
    main()
