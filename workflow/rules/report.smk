rule tables:
    input:
        invocation.all_trained,
        newest_records,
    output:
        summary=report(
            "{folder}/tables/summary.csv",
            caption="../report/summary.rst",
            category="{folder}",
            subcategory="Tables",
        ),
        runs="{folder}/tables/runs.csv",
        history="{folder}/tables/history.csv",
    log:
        "{folder}/logs/tables.log",
    localrule: True
    shell:
        logged("render.py", "tables {wildcards.folder:q}")


rule plots:
    """The output is a copy of figures/, as Snakemake would delete a user's own files there."""
    input:
        invocation.all_trained,
        newest_records,
    output:
        figures=report(
            directory("{folder}/.work/figures"),
            patterns=["{figure}.png"],
            caption="../report/figure.rst",
            category="{folder}",
            subcategory="Figures",
        ),
        for_the_report="{folder}/.work/pictures.json",
    log:
        "{folder}/logs/plots.log",
    localrule: True
    shell:
        logged(
            "render.py",
            "plots {wildcards.folder:q}",
            then="cp -R -- {wildcards.folder:q}/figures {output.figures:q}",
        )


rule report:
    input:
        rules.tables.output,
        rules.plots.output,
    output:
        report(
            "{folder}/report.html",
            caption="../report/report.rst",
            category="{folder}",
            subcategory="Report",
        ),
    log:
        "{folder}/logs/report.log",
    localrule: True
    shell:
        logged("render.py", "report {wildcards.folder:q}")


rule figures:
    """Tables, figures and report from the stored records. It has no inputs, so it never trains."""
    localrule: True
    params:
        folders=invocation.stored_studies,
    shell:
        script("render.py", "all {params.folders:q}")
