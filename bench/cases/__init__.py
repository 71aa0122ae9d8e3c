"""The registry of cases. Each family of methods is a module with a `CASES` list."""

from bench.cases import (
    basis,
    descent,
    distributed,
    factor,
    fits,
    ica,
    inference,
    isomap,
    kernel_pca,
    kernels,
    kmeans,
    lle,
    mds,
    multifrontal,
    nonlinear,
    nonlinear_methods,
    pairwise,
    pipelines,
    predictions,
    selection,
    sparse,
    startup,
    streaming,
    tsne,
)

CASES_BY_NAME = {
    case.name: case
    for module in (
        kernels,
        fits,
        predictions,
        pipelines,
        basis,
        descent,
        ica,
        inference,
        selection,
        nonlinear,
        pairwise,
        kernel_pca,
        kmeans,
        lle,
        factor,
        mds,
        tsne,
        isomap,
        nonlinear_methods,
        streaming,
        distributed,
        sparse,
        startup,
        multifrontal,
    )
    for case in module.CASES
}
