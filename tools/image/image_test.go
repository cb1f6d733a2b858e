package main

import (
	"archive/tar"
	"bytes"
	"crypto/x509"
	"debug/elf"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/validate"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// tinyProgram writes the headers of a program with one segment, which spares the tests a cross-compile.
func tinyProgram(t *testing.T, machine elf.Machine, segment elf.ProgType) string {
	t.Helper()
	header := elf.Header64{Type: uint16(elf.ET_EXEC), Machine: uint16(machine), Version: 1, Phoff: 64, Ehsize: 64, Phentsize: 56, Phnum: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	data, err := binary.Append(nil, binary.LittleEndian, struct {
		elf.Header64
		elf.Prog64
	}{header, elf.Prog64{Type: uint32(segment)}})
	must(t, err)
	path := filepath.Join(t.TempDir(), "program")
	must(t, os.WriteFile(path, data, 0o600))
	return path
}

func pack(t *testing.T, binaries ...string) string {
	t.Helper()
	archive := filepath.Join(t.TempDir(), "image.tar")
	must(t, run("v1.2.3+4", archive, binaries))
	return archive
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

func filesOf(t *testing.T, image v1.Image) map[string]file {
	t.Helper()
	files, archive := map[string]file{}, tar.NewReader(mutate.Extract(image))
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		must(t, err)
		data, err := io.ReadAll(archive)
		must(t, err)
		if header.Uid != 0 || !header.ModTime.Equal(epoch) || header.Mode&0o022 != 0 && header.Name != "tmp" {
			t.Errorf("%s has owner %d, mode %o and time %s", header.Name, header.Uid, header.Mode, header.ModTime)
		}
		files[header.Name] = file{mode: header.Mode, data: data}
	}
}

func TestOneIndexHasANonRootImageForEachArchitecture(t *testing.T) {
	binaries := map[string]string{"linux/amd64": tinyProgram(t, elf.EM_X86_64, elf.PT_LOAD), "linux/arm64": tinyProgram(t, elf.EM_AARCH64, elf.PT_LOAD)}
	folder := t.TempDir()
	must(t, exec.Command("tar", "-C", folder, "-xf", pack(t, binaries["linux/amd64"], binaries["linux/arm64"])).Run())
	top, err := layout.ImageIndexFromPath(folder)
	must(t, err)
	must(t, validate.Index(top))
	entries, err := top.IndexManifest()
	must(t, err)
	if m := entries.Manifests; len(m) != 1 || m[0].Annotations["org.opencontainers.image.ref.name"] != "v1.2.3_4" {
		t.Fatalf("the archive has %+v", m)
	}
	index, err := top.ImageIndex(entries.Manifests[0].Digest)
	must(t, err)
	entries, err = index.IndexManifest()
	must(t, err)
	for _, entry := range entries.Manifests {
		image, err := index.Image(entry.Digest)
		must(t, err)
		config, err := image.ConfigFile()
		must(t, err)
		platform, files := entry.Platform.String(), filesOf(t, image)
		if config.Platform().String() != platform || config.Config.User != "65532:65532" {
			t.Errorf("%s has the settings %+v", platform, config)
		}
		if f := files[config.Config.Entrypoint[0][1:]]; f.mode != 0o755 || !bytes.Equal(f.data, read(t, binaries[platform])) {
			t.Errorf("%s does not start its own binary", platform)
		}
		roots := files["etc/ssl/certs/ca-certificates.crt"].data
		if count := bytes.Count(roots, []byte("BEGIN CERTIFICATE")); count < 80 || !x509.NewCertPool().AppendCertsFromPEM(roots) {
			t.Errorf("%s has %d authorities", platform, count)
		}
		if mode := files["tmp"].mode; mode != 0o1777 {
			t.Errorf("%s has /tmp with mode %o", platform, mode)
		}
		delete(binaries, platform)
	}
	if len(binaries) > 0 {
		t.Errorf("the index lacks %v", binaries)
	}
}

func TestSameBinariesGiveTheSameArchive(t *testing.T) {
	first := pack(t, tinyProgram(t, elf.EM_X86_64, elf.PT_LOAD), tinyProgram(t, elf.EM_AARCH64, elf.PT_LOAD))
	second := pack(t, tinyProgram(t, elf.EM_AARCH64, elf.PT_LOAD), tinyProgram(t, elf.EM_X86_64, elf.PT_LOAD))
	if !bytes.Equal(read(t, first), read(t, second)) {
		t.Error("the archives differ")
	}
}

func TestBinaryThatCouldNotRunIsRefused(t *testing.T) {
	good := tinyProgram(t, elf.EM_X86_64, elf.PT_LOAD)
	for cause, binaries := range map[string][]string{
		"usage":                   nil,
		"no such file":            {"missing"},
		"not a Linux program":     {"go.mod"},
		"EM_RISCV":                {tinyProgram(t, elf.EM_RISCV, elf.PT_LOAD)},
		"CGO_ENABLED=0":           {tinyProgram(t, elf.EM_X86_64, elf.PT_INTERP)},
		"second binary for amd64": {good, good},
	} {
		archive := filepath.Join(t.TempDir(), "image.tar")
		if err := run("v1", archive, binaries); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want an error with %q", err, cause)
		}
		if _, err := os.Stat(archive); err == nil {
			t.Errorf("%s: an archive was written", cause)
		}
	}
}
