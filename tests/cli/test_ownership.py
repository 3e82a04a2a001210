import lastbit as lb
from lastbit._cli.run.ownership import find_origin


def spread(x):
    return x * x


def test_a_function_and_its_doubledouble_get_separate_rows():
    names = [find_origin(fun, __file__).name for fun in (spread, lb.doubledouble(spread))]
    assert names == ["spread", "doubledouble(spread)"]
