project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    html-math-method: mathml  # The browser draws it, so formulas show offline too.

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]
