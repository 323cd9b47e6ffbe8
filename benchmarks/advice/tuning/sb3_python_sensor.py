"""Trains A2C from stable-baselines3 to steer among obstacles.

Fault: the environment measures the distance to each obstacle in a Python loop.
Fix: do it with NumPy.
"""

import math
import sys
import time

import gymnasium
import numpy as np
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)


class Field(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Discrete(4)
    moves = ((1, 0), (-1, 0), (0, 1), (0, -1))

    def __init__(self):
        self.grid = np.random.default_rng(0).uniform(-100, 100, (2, 4000))
        self.obstacles = self.grid.T.tolist()

    def clearance(self):
        x, y = self.x, self.y
        if fixed:
            return math.sqrt(((self.grid[0] - x) ** 2 + (self.grid[1] - y) ** 2).min())
        return min(
            math.sqrt((a - x) ** 2 + (b - y) ** 2) for a, b in self.obstacles
        )  # cause: python_bound

    def reset(self, seed=None, options=None):
        self.x = self.y = 0.0
        return np.float32([0, 0, self.clearance()]), {}

    def step(self, action):
        self.x += self.moves[action][0]
        self.y += self.moves[action][1]
        room = self.clearance()
        return np.float32([self.x, self.y, room]), room, room < 0.2, False, {}


def after_step(local_names, _):
    if local_names["n_steps"] == 0:
        print("clock", time.perf_counter())
    return True


A2C("MlpPolicy", make_vec_env(Field, 8), device="cpu", seed=0).learn(1600, callback=after_step)
