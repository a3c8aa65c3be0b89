import pytest


@pytest.fixture
def network(network):
    """Each of the many launches would spend a second looking for other networks."""
    network.settings = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "^ofi,openib,uct"}
    return network
