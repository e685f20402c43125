"""Each algorithm as its paper states it: loops over scalars, sharing no code with `rl`.

An episode has `reward`, and lists of scalar tensors: `new`, `old` and `sampling` log-probabilities.
"""

import statistics

import torch


def clip(value, low, high):
    return value.new_tensor(low) if value < low else value.new_tensor(high) if value > high else value


def pessimistic(ratio, advantage, low, high):
    return min(ratio * advantage, clip(ratio, 1 - low, 1 + high) * advantage)


def ratios(episode, old="sampling"):
    return [torch.exp(new - before) for new, before in zip(episode.new, getattr(episode, old), strict=True)]


def standardised(group):
    rewards = [episode.reward for episode in group]
    return [(e, (e.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)) for e in group]


def tokens_in(groups):
    return sum(len(episode.new) for group in groups for episode in group)


def episodes_in(groups):
    return sum(map(len, groups))


def grpo(groups, limit, high=0.2):
    """DeepSeekMath's advantage and clipping, with DAPO's average over tokens."""
    terms = [pessimistic(r, a, 0.2, high) for group in groups for e, a in standardised(group) for r in ratios(e)]
    return -sum(terms) / tokens_in(groups)


def dapo(groups, limit):
    return grpo(groups, limit, high=0.28)


def dapo_length_reward(length, limit, buffer):
    if length <= limit - buffer:
        return 0
    return ((limit - buffer) - length) / buffer if length <= limit else -1


def dr_grpo(groups, limit):
    total = 0
    for group in groups:
        mean = statistics.mean(episode.reward for episode in group)
        total += sum(pessimistic(r, e.reward - mean, 0.2, 0.2) for e in group for r in ratios(e))
    return -total / episodes_in(groups) / limit


def rloo(groups, limit):
    """On-policy, and over `limit`, which only scales it."""
    total = 0
    for group in groups:
        for episode in group:
            baseline = statistics.mean(other.reward for other in group if other is not episode)
            total += (episode.reward - baseline) * sum(episode.new)
    return -total / episodes_in(groups) / limit


def gspo(groups, limit):
    total = 0
    for episode, advantage in (pair for group in groups for pair in standardised(group)):
        ratio = torch.exp(sum(episode.new) - sum(episode.sampling)) ** (1 / len(episode.new))
        total += pessimistic(ratio, advantage, 3e-4, 4e-4)
    return -total / episodes_in(groups)


def cispo(groups, limit):
    total = 0
    for episode, advantage in (pair for group in groups for pair in standardised(group)):
        for ratio, new in zip(ratios(episode), episode.new, strict=True):
            total += clip(ratio, 0.0, 5.0).detach() * advantage * new
    return -total / tokens_in(groups)


def async_grpo(groups, limit):
    total = 0
    for episode, advantage in (pair for group in groups for pair in standardised(group)):
        for ratio, new, sampling in zip(ratios(episode), episode.new, episode.sampling, strict=True):
            moved = torch.exp(new) - torch.exp(sampling)
            if (moved if advantage > 0 else -moved) <= 0.3:
                weight = clip(ratio, 0.8 if advantage > 0 else 0.0, 1.3).detach()
                total += advantage * weight * ratio / ratio.detach()
    return -total / tokens_in(groups)


def sequence_masked(groups):
    total = 0
    for episode, advantage in (pair for group in groups for pair in standardised(group)):
        if advantage >= 0 or (sum(episode.sampling) - sum(episode.new)) / len(episode.new) <= 0.1:
            total += sum(pessimistic(ratio, advantage, 0.2, 0.2) for ratio in ratios(episode))
    return -total / tokens_in(groups)


def corrected_grpo(groups, weight, level):
    """Decoupled PPO: the ratio is to the learner's old policy, and `weight` bridges that and the sampler."""
    total = 0
    for episode, advantage in (pair for group in groups for pair in standardised(group)):
        bridges = [torch.exp(old - sampling) for old, sampling in zip(episode.old, episode.sampling, strict=True)]
        if level == "sequence":
            bridges = [torch.stack(bridges).prod()] * len(bridges)
        for bridge, ratio in zip(bridges, ratios(episode, "old"), strict=True):
            total += weight(float(bridge)) * pessimistic(ratio, advantage, 0.2, 0.2)
    return -total / tokens_in(groups)


def gae(reward, values, gamma, lam):
    """The sum of discounted errors, written out for each step."""
    rewards, following = [0] * (len(values) - 1) + [reward], [*values[1:], 0]
    errors = [r + gamma * later - value for r, later, value in zip(rewards, following, values, strict=True)]
    return [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(values))]


def ppo(episodes, gamma, lam, value_clip, value_weight, kl_weight, entropy_weight):
    """Episodes also have `values`, `old_values`, `reference` and `entropy`. Advantages are whitened."""
    advantages = [gae(e.reward, [float(v) for v in e.old_values], gamma, lam) for e in episodes]
    flat = [advantage for row in advantages for advantage in row]
    total = 0
    for e, row in zip(episodes, advantages, strict=True):
        for t, advantage in enumerate(row):
            white = (advantage - statistics.mean(flat)) / (statistics.pstdev(flat) + 1e-4)
            target, near = advantage + e.old_values[t], e.old_values[t]
            near = near + clip(e.values[t] - near, -value_clip, value_clip)
            against = torch.exp(e.reference[t]) / torch.exp(e.new[t])
            total += (
                -pessimistic(ratios(e)[t], white, 0.2, 0.2)
                + value_weight * max((e.values[t] - target) ** 2, (near - target) ** 2) / 2
                + kl_weight * (against - torch.log(against) - 1)
                - entropy_weight * e.entropy[t]
            )
    return total / len(flat)
