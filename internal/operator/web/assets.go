package web

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"net/http"
)

// assets holds the URL of each asset, which changes with its content.
var assets = map[string]string{"style.css": assetURL("style.css"), "icon.svg": assetURL("icon.svg")}

func assetURL(name string) string {
	data, err := fs.ReadFile(files, "assets/"+name)
	if err != nil {
		panic(err)
	}
	return fmt.Sprintf("/assets/%s?v=%.4x", name, sha256.Sum256(data))
}

func serveAsset(v *visit) error {
	name := v.r.PathValue("file")
	if _, known := assets[name]; !known {
		return errNoPage
	}
	// Pages name an asset with its hash.
	v.w.Header().Set("Cache-Control", "max-age=86400")
	http.ServeFileFS(v.w, v.r, files, "assets/"+name)
	return nil
}
