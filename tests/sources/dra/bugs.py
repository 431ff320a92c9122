"""Bugs that the model must find. Each is planted in the DRA driver as that starts."""

from msgspec.structs import replace


def first_available():
    """The kubelet is told of `gpu/small`, and looks for `gpu`."""
    from mps_agent.sources.dra.claims import DeviceResult

    DeviceResult.main_request = property(lambda result: result.request)


def no_gate_at_a_restart():
    from mps_agent.tenancy.node_agent import NodeAgent

    right = NodeAgent.edits
    NodeAgent.edits = lambda *arguments: replace(right(*arguments), daemon_link=None)


def moved_claim():
    """A spec belongs to the claim, and is written again only for a running pod."""
    from mps_agent.sources.dra.specs import SpecKeeper

    right = SpecKeeper._renew

    def wrong(self, claim, pods, has_a_spec):
        if not has_a_spec and any(p.status.phase == "Running" and not p.deleted for p in pods):
            right(self, claim, pods, has_a_spec)

    SpecKeeper._renew = wrong
