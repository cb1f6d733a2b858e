package main

import (
	"bytes"
	"debug/elf"
	"encoding/pem"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/crypto/x509roots/fallback/bundle"
)

const (
	// user is a number, as Kubernetes cannot tell from a name that it is not root.
	user    = "65532:65532"
	home    = "home/retryledger"
	program = "usr/local/bin/retryledger"
)

var architectures = map[elf.Machine]string{elf.EM_X86_64: "amd64", elf.EM_AARCH64: "arm64"}

// newIndex has an image for each binary, in an order that does not depend on theirs.
func newIndex(version string, files []string) (v1.ImageIndex, error) {
	binaries := map[string][]byte{}
	for _, file := range files {
		binary, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		architecture, err := architectureOf(binary)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
		if binaries[architecture] != nil {
			return nil, fmt.Errorf("%s is a second binary for %s", file, architecture)
		}
		binaries[architecture] = binary
	}
	index := mutate.IndexMediaType(empty.Index, types.OCIImageIndex)
	for _, architecture := range slices.Sorted(maps.Keys(binaries)) {
		platform := v1.Platform{OS: "linux", Architecture: architecture}
		image, err := newImage(version, platform, binaries[architecture])
		if err != nil {
			return nil, err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: &platform}})
	}
	return index, nil
}

func architectureOf(binary []byte) (string, error) {
	f, err := elf.NewFile(bytes.NewReader(binary))
	switch {
	case err != nil:
		return "", fmt.Errorf("not a Linux program: %w", err)
	case architectures[f.Machine] == "":
		return "", fmt.Errorf("built for %s, and the image is for amd64 and arm64", f.Machine)
	case slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }):
		return "", fmt.Errorf("linked dynamically for %s, and the image has no libraries: build with CGO_ENABLED=0", architectures[f.Machine])
	}
	return architectures[f.Machine], nil
}

func newImage(version string, platform v1.Platform, binary []byte) (v1.Image, error) {
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image, err := mutate.ConfigFile(base, &v1.ConfigFile{
		OS: platform.OS, Architecture: platform.Architecture, Created: v1.Time{Time: epoch}, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: []string{"/" + program}, User: user, WorkingDir: "/" + home,
			Env:    []string{"PATH=/usr/local/bin", "HOME=/" + home},
			Labels: map[string]string{"org.opencontainers.image.title": "retryledger", "org.opencontainers.image.version": version},
		},
	})
	if err != nil {
		return nil, err
	}
	for _, files := range [][]file{system(), {{name: program, mode: 0o755, data: binary}}} {
		var packed bytes.Buffer
		if err := writeTar(&packed, files); err != nil {
			return nil, err
		}
		open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(packed.Bytes())), nil }
		layer, err := tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
		if err != nil {
			return nil, err
		}
		if image, err = mutate.AppendLayers(image, layer); err != nil {
			return nil, err
		}
	}
	return image, nil
}

// system is all that the image has beside the program. The user cannot write to its home, so a
// server that was given no database fails, and starts no ledger that would vanish with the container.
func system() []file {
	files := []file{
		{name: "etc/passwd", mode: 0o644, data: []byte("retryledger:x:" + user + "::/" + home + ":/sbin/nologin\n")},
		{name: "etc/ssl/certs/ca-certificates.crt", mode: 0o644, data: authorities()},
		// The proxy keeps large bodies here.
		{name: "tmp/", mode: 0o1777},
	}
	for _, folder := range []string{"etc", "etc/ssl", "etc/ssl/certs", "home", home, "usr", "usr/local", "usr/local/bin"} {
		files = append(files, file{name: folder + "/", mode: 0o755})
	}
	return files
}

// authorities are Mozilla's, at the version in go.mod. PEM cannot say that
// trust in one has a limit, so such an authority is left out.
func authorities() []byte {
	var all []byte
	for root := range bundle.Roots() {
		if root.Constraint == nil {
			all = append(all, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Certificate})...)
		}
	}
	return all
}
