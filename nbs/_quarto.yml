project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    html-math-method: mathml  # The browser draws it, so the site needs no other host.

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]
