package deploy

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

var releasedImage = flag.String("image", "", "run this archive from `make image`, in place of one that the test packs")

// image is this machine's image, unpacked.
type image struct {
	folder string
	Config struct {
		Entrypoint, Env  []string
		User, WorkingDir string
	}
}

func command(t *testing.T, folder string, args ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
	cmd.Dir = folder
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, output)
	}
}

func imageArchive(t *testing.T) string {
	if *releasedImage != "" {
		return *releasedImage
	}
	folder := harness.Folder(t)
	// A release's flags would compile every package again. These only link.
	command(t, "../..", "go", "build", "-ldflags=-s -w -linkmode=external -extldflags=-static", "-o", folder+"/retryledger", "./cmd/retryledger")
	command(t, "../../tools/image", "go", "run", ".", "-version=test", "-o", folder+"/image.tar", folder+"/retryledger")
	return folder + "/image.tar"
}

// unpackImage reads the archive as the OCI specification says, with none of the code that wrote it.
func unpackImage(t *testing.T) (i image) {
	type descriptor struct {
		Digest   string
		Platform struct{ OS, Architecture string }
	}
	var (
		top, index struct{ Manifests []descriptor }
		manifest   struct {
			Config descriptor
			Layers []descriptor
		}
		layout = harness.Folder(t)
	)
	blob := func(d descriptor) string {
		return filepath.Join(layout, "blobs", strings.Replace(d.Digest, ":", "/", 1))
	}
	read := func(file string, value any) {
		data, err := os.ReadFile(file)
		harness.Must(t, err)
		harness.Must(t, json.Unmarshal(data, value))
	}
	command(t, ".", "tar", "-C", layout, "-xf", imageArchive(t))
	read(layout+"/index.json", &top)
	read(blob(top.Manifests[0]), &index)
	ours := slices.IndexFunc(index.Manifests, func(d descriptor) bool {
		return d.Platform.OS == runtime.GOOS && d.Platform.Architecture == runtime.GOARCH
	})
	if ours < 0 {
		t.Fatalf("the image is not for this machine: %v", index)
	}
	read(blob(index.Manifests[ours]), &manifest)
	read(blob(manifest.Config), &i)
	i.folder = harness.Folder(t)
	harness.Must(t, os.Chmod(i.folder, 0o755))
	for _, layer := range manifest.Layers {
		command(t, i.folder, "tar", "-xpzf", blob(layer))
	}
	return i
}
