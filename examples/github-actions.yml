# Copy this to .github/workflows/ to run a project's RDMA tests on an ordinary runner. Put the .deb that
# `packaging/build` makes where the job can download it, and name that place in the variable SOFTVERBS_DEB_URL.
name: RDMA tests
on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Install softverbs
        env:
          DEB_URL: ${{ vars.SOFTVERBS_DEB_URL }}
        run: |
          curl --fail --location --output "$RUNNER_TEMP/softverbs.deb" "$DEB_URL"
          sudo apt-get update
          sudo apt-get install --yes "$RUNNER_TEMP/softverbs.deb" libibverbs-dev librdmacm-dev
          softverbs doctor
      - run: make
      - name: Test
        run: softverbs run -- make check
      - name: Test on a bad network
        run: softverbs run --fault loss=1%,reorder=1% -- make check
