rule report:
    """Tables, figures and the report, from one reading of the records."""
    input:
        all_trained,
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
        # A copy of figures/, as Snakemake would delete a user's own files there.
        figures=report(
            directory("{folder}/.work/figures"),
            patterns=["{figure}.png"],
            caption="../report/figure.rst",
            category="{folder}",
            subcategory="Figures",
        ),
        page=report(
            "{folder}/report.html",
            caption="../report/report.rst",
            category="{folder}",
            subcategory="Report",
        ),
        # What `all` asks for. The page would not do, as a failed invocation leaves one too.
        done=temp(touch(f"{{folder}}/.work/{invocation.token}")),
    localrule: True
    params:
        closing=invocation.closing_file,
    shell:
        script("report.py", "{wildcards.folder:q} {output.figures:q} {params.closing:q}")


rule figures:
    """Tables, figures and report from the stored records. It has no inputs, so it never trains."""
    localrule: True
    params:
        folders=invocation.stored_studies,
    shell:
        script("figures.py", "{params.folders:q}")
