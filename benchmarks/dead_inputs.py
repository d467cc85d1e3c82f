"""Whether updates slow down as unused state decays: python -m benchmarks.dead_inputs

Half of the inputs are 0 after the first epoch. A net that has made 3,000 updates on them then takes
turns with a new one.
"""

import functools

from .contenders import hardware, layerwise_loop, made_up_data, median_seconds, plain_loop

LAYERS, BATCH_SIZE, UPDATES = [2048, 1024, 256, 10], 32, 3000
LOOPS = {
    "plain loop": plain_loop,
    "layerwise": layerwise_loop,
    "layerwise, compile=False": functools.partial(layerwise_loop, compile=False),
}


def after(loop, dead_updates):
    data = made_up_data(LAYERS, 20 * BATCH_SIZE)
    updates = loop(LAYERS, data, BATCH_SIZE)
    for done in range(20 + dead_updates):
        if done == 20:  # State that was 0 from the start would have nothing to decay from.
            data[0][:, ::2] = 0
        next(updates)
    return updates


def main():
    print(f"{hardware()}; {LAYERS}\n{'':26}{'early':>8}{'late':>11}")
    for name, loop in LOOPS.items():
        nets = {"early": after(loop, 1), "late": after(loop, UPDATES)}
        early, late = median_seconds(nets, rounds=15, steps=8).values()
        print(f"{name:26}{1000 * early:8.2f} ms{1000 * late:8.2f} ms{late / early:8.2f} x")


if __name__ == "__main__":
    main()
