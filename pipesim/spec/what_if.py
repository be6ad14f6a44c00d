"""Departures from a uniform cluster and a uniform batch."""

from __future__ import annotations

from pipesim.spec.section import Section


class WhatIf(Section):
    pass
