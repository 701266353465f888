"""The mean and covariance of samples of the load, for R independent rows of N items."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from moescope.routing.steps import Array

RISE = 4.0  # standard deviations. More helps where a device has many slots, and harms where it has one or two.
FEW_SAMPLES = 24  # With this many, half of an expert's measured rise is believed.
MIN_TRUST = 0.15  # of a covariance. Two samples can never prove one, but two kinds of traffic do have it.
# Shares of a layer's routes on this grid multiply and add exactly in float64. So a covariance does not depend on the
# order in which BLAS adds, which differs between CPUs, and every rank gets the same plan.
_GRID = 2.0**26


@dataclass(frozen=True)
class Moments:
    """Loads as shares of their layer's routes. A sample weighs as much as it has routes."""

    mean: Array  # [R, N]
    deviations: Array  # [R, N, S], scaled so that their products add up to the covariance
    freedom: Array  # [R] the number of equally large samples that would tell as much, less one

    @classmethod
    def of(cls, samples: Array) -> Moments:
        """A row for each layer of `samples` [S, L, E]."""
        routes = samples.sum(axis=2, keepdims=True)
        total = np.where(routes.any(axis=0), routes.sum(axis=0), 1)
        mean, weight = samples.sum(axis=0) / total, routes / total
        deviations = (samples / np.where(routes > 0, routes, 1) - mean) * np.sqrt(weight)
        equivalent = 1 / np.square(weight).sum(axis=(0, 2)).clip(1 / len(samples), 1)
        return cls(mean, np.rint(deviations.transpose(1, 2, 0) * _GRID) / _GRID, equivalent - 1)

    def __getitem__(self, rows: slice) -> Moments:
        return Moments(self.mean[rows], self.deviations[rows], self.freedom[rows])

    def take(self, items: Array) -> Moments:
        """Splits each row into equally many rows, which hold the `items` [R x parts, n]."""
        rows = np.arange(len(items)) // (len(items) // len(self.mean))
        return Moments(self.mean[rows[:, None], items], self.deviations[rows[:, None], items], self.freedom[rows])

    def grouped(self, groups: int) -> Moments:
        """With each run of N / `groups` items as one."""
        rows, _, samples = self.deviations.shape
        mean, deviations = self.mean.reshape(rows, groups, -1), self.deviations.reshape(rows, groups, -1, samples)
        return Moments(mean.sum(axis=2), deviations.sum(axis=2), self.freedom)

    def risen(self) -> Array:
        """The load of each item when it is high. The fewer the samples, the nearer this stays to the mean. -> [R, N]"""
        rise = RISE * self.freedom / (self.freedom + FEW_SAMPLES)
        return np.asarray(self.mean + rise[:, None] * np.sqrt(np.square(self.deviations).sum(axis=2)))

    def covariance(self) -> Array:
        """What is measured between two items counts only as far as the row's covariances exceed chance. -> [R, N, N]"""
        covariance: Array = self.deviations @ self.deviations.swapaxes(1, 2)
        items = np.arange(self.mean.shape[1])
        variance = covariance[:, items, items]
        covariance[:, items, items] = 0
        # Between independent items, the square of a measured covariance is about their variances' product / freedom.
        chance = np.square(variance.sum(axis=1)) - np.square(variance).sum(axis=1)
        measured = np.square(covariance).sum(axis=(1, 2)) * self.freedom
        covariance *= ((measured - chance) / np.where(measured > 0, measured, 1)).clip(MIN_TRUST)[:, None, None]
        covariance[:, items, items] = variance
        return covariance
