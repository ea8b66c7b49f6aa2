import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import teletensor as tt

VALUES = np.random.default_rng(0).normal(size=1000)


@pytest.fixture
def figure():
    matplotlib.use("Agg")
    yield plt.figure()
    plt.close()


def test_a_histogram_costs_one_round_trip(session, figure):
    counts, _, _ = plt.hist(tt.asarray(VALUES))
    figure.canvas.draw()
    np.testing.assert_array_equal(counts, np.histogram(VALUES)[0])
    assert session.stats().round_trips == 1


def test_a_line_costs_one_round_trip(session, figure):
    (line,) = plt.plot(tt.asarray(VALUES))
    figure.canvas.draw()
    np.testing.assert_array_equal(line.get_ydata(), VALUES)
    assert session.stats().round_trips == 1


def test_an_image_costs_one_round_trip(session, figure):
    image = plt.imshow(tt.asarray(VALUES).reshape(25, 40))
    np.testing.assert_array_equal(image.get_array(), VALUES.reshape(25, 40))
    assert session.stats().round_trips == 1


def test_a_data_frame_costs_one_round_trip(session):
    pd.testing.assert_frame_equal(pd.DataFrame(tt.asarray(VALUES).to_numpy()), pd.DataFrame(VALUES))
    assert session.stats().round_trips == 1
