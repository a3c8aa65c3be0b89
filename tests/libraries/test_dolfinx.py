"""These need DPM_MPI=dolfinx."""

import pytest
from example_runs.checks import CHECKS, EXAMPLES, Example

HEAT = Example("dolfinx_heat", "old.x.array[:] =", 20, 8, 8, tolerance=1e-11)

GROWING = """
    import sys, dpm, numpy as np, ufl
    from dolfinx import fem, mesh

    def grow(world, family, degree, way):
        cube = mesh.create_unit_cube(world.comm, 3, 2, 2)
        shape = [(3,)] if family in ("Lagrange", "DG") else []
        space = fem.functionspace(cube, (family, int(degree), *shape))
        u, source = fem.Function(space), fem.Function(space)
        source.interpolate(lambda x: np.array([x[1], 2 * x[2] - x[0], 3 * x[0]]))

        dofs, nodes = space.dofmap.list, u.x.array.reshape(-1, space.dofmap.bs)
        ids, owned = cube.topology.original_cell_index, cube.topology.index_map(3).size_local
        unknowns = space.dofmap.index_map
        cube.topology.create_entity_permutations()
        turns = cube.topology.get_cell_permutation_info()

        def get():
            values = nodes[dofs]
            if way == "turned":
                space.element.Tt_apply(values.reshape(-1), turns, 1)
            return values

        def put(values):
            if way == "turned":
                space.element.Tt_inv_apply(values.reshape(-1), turns, 1)
            nodes[dofs] = values

        if way == "array":
            box, own = slice(*unknowns.local_range), nodes[: unknowns.size_local]
            world.array("u", (unknowns.size_global, 3), box=(box, slice(0, 3)), buffer=own)
        elif way == "by unknown":
            numbers = np.append(np.arange(*unknowns.local_range), unknowns.ghosts)
            put = lambda values: np.copyto(nodes, values)
            world.items("u", lambda: numbers, lambda: nodes, put, lambda: unknowns.size_local)
        else:
            world.items("u", lambda: ids, get, put, lambda: owned)
        for step in world.steps(9):
            u.x.array[:] += source.x.array
        error = fem.assemble_scalar(fem.form(ufl.inner(u - 9 * source, u - 9 * source) * ufl.dx))
        return world.comm.allreduce(error)

    if (error := dpm.run(grow, *sys.argv[1:], size=2, schedule={3: 3, 6: 1})) is not None:
        print(error)
"""


@pytest.mark.parametrize("check", CHECKS)
def test_it_gives_the_answer_of_its_plain_form(launcher, check):
    check(launcher, HEAT)


@pytest.mark.parametrize(
    "words",
    [("Lagrange", 3, "raw"), ("DG", 1, "raw"), ("N1curl", 2, "turned"), ("RT", 2, "turned")],
)
def test_an_element_is_kept_cell_by_cell(launcher, words):
    assert abs(float(launcher.python(GROWING, *words, n=3).stdout)) < 1e-20


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (("N1curl", 2, "raw"), "depend on the orientation of the mesh's cells"),
        (("Lagrange", 1, "array"), "array 'u' is in the order of dolfinx"),
        (("Lagrange", 2, "by unknown"), "items 'u' is in the order of dolfinx"),
    ],
)
def test_a_form_that_depends_on_the_size_is_refused(launcher, words, problem):
    done = launcher.python(GROWING, *words, n=3, status=1)
    assert problem in done.stderr and not done.stdout


def test_a_vector_of_a_dmplex_is_refused_as_a_buffer(launcher):
    script = """
        import dpm
        from petsc4py import PETSc

        def count(world):
            mesh = PETSc.DMPlex().createBoxMesh([4, 4], simplex=False, comm=world.comm)
            mesh.distribute()
            mesh.setNumFields(1)
            mesh.setSection(mesh.createSection([1], [1, 0, 0]))
            u = mesh.createGlobalVec()
            world.array("u", u.size, box=slice(*u.owner_range), buffer=u.array)
            for step in world.steps(9):
                u.shift(1)

        dpm.run(count, schedule={5: 1})
    """
    assert "array 'u' is in the order of DMPlex" in launcher.python(script, n=2, status=1).stderr


@pytest.mark.parametrize(
    "writer",
    [
        'XDMFFile(world.comm, "u.xdmf", "w")',
        'VTKFile(world.comm, "u.pvd", "w")',
        'VTXWriter(world.comm, "u.bp", [old])',
    ],
)
def test_a_writer_that_each_entry_would_open_afresh_is_refused(launcher, writer):
    text = (EXAMPLES / "dolfinx_heat.py").read_text().replace("fem, mesh", "fem, io, mesh")
    text = text.replace("    for _ in world", f"    file = io.{writer}\n    for _ in world")
    done = launcher.python(launcher.write(text), status=1)
    assert "would empty a file" in done.stderr and not done.stdout
