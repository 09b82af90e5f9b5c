"""A step's temporary memory on a mesh: a microbatch's timeline, and what the compilers add to it."""

import dataclasses
from typing import NamedTuple

from launcher.plan.cost.choice import Choice
from launcher.plan.cost.memory import Moment, Timeline
from launcher.plan.cost.shards import Shards


@dataclasses.dataclass(frozen=True)
class Habits:
    """How a compiler's buffers differ from the timeline's, as multiples. The defaults take it as it is.

    Attributes:
        activations, outer_activations: of those in use within the layers, and outside them.
        deferred: of the other weights' unreduced gradients, that wait while the layers' are computed.
        prefetched: of a layer's gathered weights, besides those in use.
        unrolled: of all the layers' gathered weights, when there is no loop to keep them apart.
        hoisted: of the weights outside the layers, that are gathered once for all microbatches.
        relaid: of the float32 weights, that are copied into another layout when ZeRO splits the update.
        summed_whole: of a gradient that is all-reduced whole, into a second buffer, before it is split.
        lanes: of the padding that would bring kept attention heads to a TPU's 128 lanes.
        tick: of one tick's kept activations, that a pipeline copies out of the stack of all.
        pipeline_inputs: of a layer's input, that each tick leaves: what enters and leaves a stage, and gradients.
        table: of the largest gradient outside the layers, beside itself, when FSDP splits its weight.
        narrow: of that gradient, anywhere outside the layers, when its shards are narrower than a TPU's lanes.
        outer_weights: of the copies of the weights that are in use outside the layers.
        in_transit: of one layer's offloaded activations, that are on their way to or from the host.
        update: of the optimizer's own temporaries.
        hoisted_table: of the largest weight outside the layers, that is gathered in float32 for all microbatches.
        accumulated: of the layers' gradients, that are copied into another layout for the microbatches' sum.
        routed: of a layer's weights, the float32 sums of gradients that a loop over its experts carries.
        neighbours, grouped: of a layer's activations in use, for each other layer that is unrolled beside it, or
            that is in its turn of a loop over groups of layers.
        offloading: of those in use, when a microbatch that offloads overlaps with the next.
        doubt: the share by which those temporaries that depend on the compiler's schedule may be larger.
        least_doubt: of all the temporaries, the least room for error to leave.
        zero_doubt: of the float32 weights, the room to add when ZeRO splits the update.
        unrolled_doubt: of a layer's activations in use, the room to add when no loop keeps the layers apart.
        split_doubt: of the same, the room to add when microbatches run on a tensor axis.
        table_doubt: of the largest gradient outside the layers, the room to add.
        relaid_doubt: of the layers' gradients under FSDP, the room to add for copies into another layout, when
            `accumulated` does not count them.
    """

    activations: float = 1
    outer_activations: float = 1
    deferred: float = 1
    prefetched: float = 0
    unrolled: float = 0
    hoisted: float = 0
    relaid: float = 0
    lanes: float = 0
    tick: float = 1
    summed_whole: float = 0
    pipeline_inputs: float = 4
    table: float = 0
    narrow: float = 0
    outer_weights: float = 1
    in_transit: float = 1
    update: float = 1
    hoisted_table: float = 0
    accumulated: float = 0
    routed: float = 0
    neighbours: float = 0
    grouped: float = 0
    offloading: float = 0
    doubt: float = 0.3
    least_doubt: float = 0
    zero_doubt: float = 0
    unrolled_doubt: float = 0
    split_doubt: float = 0
    table_doubt: float = 0
    relaid_doubt: float = 0


# Each is an effect seen in the compiler's buffer assignments, with its size fitted to them: see docs/predictions.md.
_HABITS = {
    "tpu": Habits(
        activations=0.95,
        outer_activations=0.7,
        deferred=1.95,
        unrolled=0.15,
        hoisted=0.45,
        relaid=0.7,
        lanes=0.95,
        tick=0.85,
        summed_whole=0.3,
        pipeline_inputs=2.3,
        table=1.45,
        narrow=1.4,
        in_transit=0.7,
        doubt=0.5,
        least_doubt=0.03,
    ),
    "gpu": Habits(
        activations=0.9,
        deferred=1.65,
        prefetched=1.5,
        relaid=0.25,
        pipeline_inputs=2.4,
        update=0.6,
        hoisted_table=0.75,
        accumulated=0.6,
        routed=3.2,
        neighbours=0.33,
        grouped=0.65,
        offloading=0.55,
        doubt=0.35,
        least_doubt=0.03,
        zero_doubt=0.2,
        unrolled_doubt=1,
        split_doubt=1.7,
        table_doubt=1.2,
        relaid_doubt=0.5,
    ),
}
_OTHER = Habits(outer_activations=1.3)


class Temporaries(NamedTuple):
    """Bytes on one device, bytes on its host, and how many more the device may need."""

    device: float
    offloaded: float
    doubt: float


def habits_of(platform: str) -> Habits:
    return _HABITS.get(platform, _OTHER)


def temporaries(
    layers: Timeline, outer: Timeline, shards: Shards, choice: Choice, habits: Habits
) -> Temporaries:
    """`outer` differs from `layers` only in a pipeline, where the rest of the model takes all rows at once."""
    pipelined = choice.stages > 1
    accumulates = choice.microbatches > 1 and not pipelined
    waiting, moving, offloaded = _kept(layers, choice, habits)

    # A gradient takes the optimizer's finer sharding, unless it is first added to a sum that has the weights'.
    stacked, others = shards.update_shares if choice.zero == 2 or not accumulates else shards.weight_shares
    # Where the batch's axes shard a gradient, its shard is written while the whole is still there.
    scattered = others * shards.row_ways if others * shards.row_ways < 0.9 else 0
    zero = shards.regathered * (not shards.master)
    hoisted = habits.hoisted * (accumulates and shards.gathers)
    inputs = habits.pipeline_inputs * layers.layer_input * choice.ticks * pipelined
    summed = shards.accumulated * accumulates
    throughout = summed + habits.relaid * zero + hoisted * outer.outer_weights
    throughout += (
        habits.unrolled * layers.layer_weights * shards.layers * (shards.gathers and not layers.scanned)
    )

    if accumulates and shards.gathers:
        throughout += habits.hoisted_table * shards.table
        throughout += habits.accumulated * outer.moments[-1].stacked * shards.weight_shares[0]
    activations = habits.activations + habits.offloading * (accumulates and offloaded > 0)
    activations += (habits.grouped if layers.scanned else habits.neighbours) * max(layers.side_by_side - 1, 0)
    copies = habits.prefetched * shards.gathers + habits.routed * layers.routed

    def total(moment: Moment) -> float:
        count = waiting[moment.released] + moment.stacked * stacked + moment.others * others
        if not moment.in_layers:
            count += (
                habits.outer_activations * moment.activations
                + max(habits.outer_weights - hoisted, 0) * moment.weights
            )
            count += habits.table * shards.gathers * shards.table * (moment.outer_unreduced >= shards.table)
            count += habits.narrow * shards.narrow
            count += (
                habits.summed_whole * shards.summed_whole * (moment.outer_unreduced >= shards.summed_whole)
            )
            return count + (1 + scattered) * moment.outer_unreduced + inputs / 2
        count += activations * moment.activations + moving[moment.released] + inputs
        count += moment.weights + copies * layers.layer_weights
        count += moment.unreduced + habits.deferred * moment.outer_unreduced
        count += layers.restacked * shards.stacked_share
        return count + moment.stacked * stacked * pipelined  # one tick's gradients, beside their sum

    moments = [m for m in layers.moments if m.in_layers] + [m for m in outer.moments if not m.in_layers]
    passes, exact = max(
        (throughout + total(m), summed + waiting[m.released] + m.stacked * stacked) for m in moments
    )
    layer_gradients = outer.moments[-1].stacked * stacked
    gradients = summed or layer_gradients + outer.moments[-1].others * others
    update = (
        gradients + habits.update * shards.update_temporaries + shards.offloadable * choice.offload_optimizer
    )
    exact += hoisted * outer.outer_weights  # which is already the worst case
    exact = summed if pipelined else exact  # whose buffers for all ticks leave wide gaps between them
    at_most = max(passes + habits.doubt * (passes - exact), update + habits.doubt * (update - gradients))
    peak = max(passes, update)
    in_use = max((m.activations for m in layers.moments if m.in_layers), default=0)
    at_most += habits.zero_doubt * zero + habits.table_doubt * shards.table
    at_most += habits.unrolled_doubt * in_use * (not layers.scanned)
    at_most += habits.split_doubt * in_use * (shards.row_ways > 1 and choice.microbatches > 1)
    at_most += habits.relaid_doubt * layer_gradients * (shards.gathers and not accumulates)
    doubt = max(at_most - peak, habits.least_doubt * peak)
    return Temporaries(peak, offloaded, doubt)


def _kept(layers: Timeline, choice: Choice, habits: Habits) -> tuple[list[float], list[float], float]:
    """Returns the kept bytes that wait on the device and those in transit, by groups released, and the host's."""
    stages = choice.stages
    # A pipeline's stage holds its activations from every tick, and the compilers cannot offload them from there.
    turns = choice.ticks / stages if stages > 1 else 1
    waiting, moving, offloaded = [0.0], [0.0], 0.0
    for group in reversed(layers.kept):
        here = in_transit = 0.0
        for kept in group:
            if stages == 1 and (choice.policy or kept.policy).offloads(kept.kinds):
                offloaded += kept.bytes
                in_transit += kept.bytes / kept.layers
            else:
                here += kept.bytes + habits.lanes * kept.padding
        waiting.append(waiting[-1] + turns * here)
        moving.append(habits.tick * here / stages if stages > 1 else habits.in_transit * in_transit)
    return waiting[::-1], moving[::-1], offloaded
