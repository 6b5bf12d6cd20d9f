# Each target sets up what it needs, and says what it installs. As root the test cluster has real
# kubelets; otherwise, or with E2E_NODES=simulated, its nodes are simulated.

# A directory of OpenShift's own CRDs. Without one, the tests use a stand-in with the same rules.
OPENSHIFT_CRDS ?= $(abspath $(wildcard ../shared/openshift))
CRDS = $(if $(OPENSHIFT_CRDS),OPENSHIFT_CRDS=$(OPENSHIFT_CRDS))
# LIBRARY_GO=FILE measures that binary in the same run.
BENCH = $(CRDS) cargo run --release -p e2e --bin bench -- $(if $(LIBRARY_GO),--library-go $(abspath $(LIBRARY_GO)))

.PHONY: demo test lint bench bench-scale generate dist check-packages

demo: ## KEEP=1 keeps the cluster, and prints its kubeconfig
	cargo run -p e2e --bin demo -- $(if $(KEEP),--keep)

test:
	$(CRDS) cargo test --workspace --locked

lint:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo check --workspace --locked
	RUSTDOCFLAGS='-D warnings' cargo doc --workspace --lib --no-deps --locked

bench: ## PARTS names others than "node rollout releases inputs"
	$(BENCH) $(PARTS)

bench-scale:
	E2E_NODES=simulated $(BENCH) history scale

generate: ## Rewrites deploy/installer.yaml and docs/reference.md
	cargo run -p e2e --bin generate

dist:
	cargo run --release -p e2e --bin dist

check-packages: ## Installs the committed crates outside the checkout, and runs the demo with them
	e2e/check-packages
