"""The routes behind `rebalance`."""

from __future__ import annotations

from fastapi import APIRouter

from moescope.server.agent import Agent


def router(agent: Agent) -> APIRouter:
    return APIRouter()
