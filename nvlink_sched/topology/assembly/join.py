"""Join a survey's inputs into one account of a host, or name where they disagree."""

from __future__ import annotations

import itertools

from nvlink_sched import exceptions
from nvlink_sched.files import text
from nvlink_sched.model import topology as model
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.hardware import gpu_products
from nvlink_sched.topology.survey import Sighting

QUERY = "nvidia-smi --query-gpu=index,pci.bus_id,pci.device_id,name,memory.total --format=csv"
SHOWBUS = "rocm-smi --showbus"
ONE_HOST = "Are the inputs whole, and from one host?"

_MUST_AGREE = ("address", "uuid", "vendor_id", "product_id", "module_id", "clique")


def gpus(survey: surveys.Survey) -> dict[int, Sighting]:
    """Everything known of each GPU, by its index."""
    found: dict[int, Sighting] = {}
    sources: dict[tuple[int, str], surveys.Place] = {}

    def add(index: int, sighting: Sighting) -> None:
        if index > model.MAX_INDEX or (index not in found and len(found) >= model.MAX_GPUS):
            raise sighting.place.error(f"more than the limit of {model.MAX_GPUS} GPUs on one host.")
        gpu = found.setdefault(index, Sighting(sighting.place, index))
        for key, value in vars(sighting).items():
            known = getattr(gpu, key)
            if known is None and value is not None:
                setattr(gpu, key, value)
                sources[index, key] = sighting.place
            elif key in _MUST_AGREE and value not in (None, known):
                raise sighting.place.error(
                    f"GPU{index} has {key} {text.quote(str(value))} here, but "
                    f"{text.quote(str(known))} at {sources[index, key]}. {ONE_HOST}"
                )

    for listing in survey.listings:
        for sighting in listing.gpus:
            if sighting.index is not None:
                add(sighting.index, sighting)
    # Take the longest listing first, because it can number the GPUs of the shorter listings.
    for listing in sorted(survey.listings, key=lambda listing: -len(listing.gpus)):
        if listing.gpus and listing.gpus[0].index is None:
            for index, sighting in zip(_indices(listing, found), listing.gpus):
                add(index, sighting)
    if not any(gpu.address for gpu in found.values()):
        for index, sighting in enumerate(_behind_nvswitches(survey, found)):
            add(index, sighting)

    owners: dict[str, int] = {}
    for index, gpu in sorted(found.items()):
        if gpu.address and owners.setdefault(gpu.address, index) != index:
            raise sources[index, "address"].error(
                f"GPU{owners[gpu.address]} and GPU{index} are both at {gpu.address}. {ONE_HOST}"
            )
        if device := survey.devices.get(gpu.address or ""):
            seen = Sighting(device.place, name=device.name)
            seen.vendor_id, seen.product_id = device.vendor_id or None, device.product_id or None
            add(index, seen)
            gpu.numa_node = gpu.numa_node if device.numa_node is None else device.numa_node
        elif gpu.address and any(device.is_gpu for device in survey.devices.values()):
            raise sources[index, "address"].error(
                f"GPU{index} is at {gpu.address}, where the host has no PCI device. {ONE_HOST}"
            )
    if not found:
        raise exceptions.Error(
            "No input numbers the GPUs. Add the output of `nvidia-smi topo -m` and of "
            f"`{QUERY}`, or on AMD that of `amd-smi topology`."
        )
    return dict(sorted(found.items()))


def _behind_nvswitches(survey: surveys.Survey, known: dict[int, Sighting]) -> list[Sighting]:
    """The GPUs of an NVSwitch board as lspci lists them, where no other input has addresses.

    Every pair of these GPUs has the same links, so numbering them by address does no harm.
    """
    devices = [device for _, device in sorted(survey.devices.items()) if device.is_gpu]
    on_board = all(
        gpu_products.identify(device.vendor_id, device.product_id, device.name).sxm_links
        for device in devices
    )
    if survey.has_nvswitch and on_board and sorted(known) in ([], list(range(len(devices)))):
        return [Sighting(device.place, address=device.address) for device in devices]
    return []


def _indices(listing: surveys.Listing, known: dict[int, Sighting]) -> list[int]:
    """The index of each GPU in a listing that gives only addresses."""
    addresses = [sighting.address or "" for sighting in listing.gpus]
    by_address = {gpu.address: index for index, gpu in known.items() if gpu.address}
    if by_address:
        for sighting in listing.gpus:
            if sighting.address not in by_address:
                raise sighting.place.error(
                    f"no other input has a GPU at {sighting.address}. {ONE_HOST}"
                )
        return [by_address[address] for address in addresses]

    # nvidia-smi lists GPUs by index, which follows the address. Only a list of all the GPUs,
    # still in that order or reversed by `tac`, shows that nobody picked or sorted them.
    place, ordered = listing.gpus[0].place, sorted(set(addresses))
    if known and sorted(known) != list(range(len(addresses))):
        raise place.error(
            f"this lists {len(addresses)} GPUs, and {known[min(known)].place.source} has "
            f"{len(known)}. {ONE_HOST}"
        )
    if not listing.complete or addresses not in (ordered, ordered[::-1]):
        raise place.error(
            f"this is not a list of all GPUs in order, so it cannot number them. Add the output "
            f"of `{QUERY}`."
        )
    return [ordered.index(address) for address in addresses]


def matrix(survey: surveys.Survey, known: dict[int, Sighting]) -> surveys.Matrix | None:
    """The links, after checking every matrix against the GPUs and against the other matrices."""
    for each in survey.matrices:
        for index, gpu in known.items():
            if index not in each.rows:
                raise each.rows[max(each.rows)].error(
                    f"the matrix has no row GPU{index}, which {gpu.place} lists. {ONE_HOST}"
                )
    for first, second in zip(survey.matrices, survey.matrices[1:]):
        for pair in itertools.combinations(known, 2):
            if first.links.get(pair) != second.links.get(pair):
                raise second.rows[pair[0]].error(
                    f"row GPU{pair[0]}, column GPU{pair[1]} differs from the matrix at "
                    f"{first.rows[pair[0]]}. {ONE_HOST}"
                )
    return survey.matrices[0] if survey.matrices else None


def hidden(survey: surveys.Survey, known: dict[int, Sighting]) -> list[surveys.PciDevice]:
    """The GPUs on the PCI bus that the vendor's tool did not see."""
    addresses = {gpu.address for gpu in known.values()}
    vendors = {gpu.vendor_id for gpu in known.values()}
    if None in addresses:
        return []
    return [
        device
        for device in survey.devices.values()
        if device.is_gpu and device.vendor_id in vendors and device.address not in addresses
    ]


def describe_hidden(devices: list[surveys.PciDevice]) -> str:
    def why(device: surveys.PciDevice) -> str:
        return f"{device.address} (held by {device.driver})" if device.driver else device.address

    return f"The vendor's driver does not see these GPUs: {', '.join(map(why, devices))}."
