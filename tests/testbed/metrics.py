import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.testbed import parts


def scrape(port, key=""):
    url = f"http://127.0.0.1:{port}/metrics?key={key}"
    with urllib.request.urlopen(url, timeout=30) as response:
        return response.read().decode()


def values(text, name, **labels):
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return [
        s.value
        for s in samples
        if s.name == f"mps_agent_{name}" and labels.items() <= s.labels.items()
    ]


def program(name):
    parts.need_programs(name)
    return name
