# One image with both binaries, statically linked. `make dist` builds the same with no daemon.
# The installer copies itself into other images to have them pulled, so it must stay static.
FROM rust:1.95 AS build
WORKDIR /source
COPY . .
RUN for binary in installer-cli installer-controller; do \
      cargo rustc --release --locked -p "$binary" --bin "$binary" -- -Ctarget-feature=+crt-static || exit; \
    done

FROM scratch
COPY --from=build /source/target/release/installer-cli /source/target/release/installer-controller /usr/bin/
ENV PATH=/usr/bin
