package web

import (
	"cmp"
	"fmt"
	"math"
	"net/http"

	"github.com/retryledger/retryledger/internal/operator/threadexport"
)

func (s *site) exportThread(v *visit) error {
	format, err := threadexport.ParseFormat(cmp.Or(v.query("format"), string(threadexport.Markdown)))
	if err != nil {
		return badAddress(err)
	}
	if !s.exports.TryAcquire(1) {
		return refuse(http.StatusTooManyRequests, "The server is busy with other exports. Try again shortly.")
	}
	defer s.exports.Release(1)
	name := v.r.PathValue("workflow")
	posts, _, err := s.posts(v.r.Context(), name, 0, math.MaxInt)
	if err != nil {
		return err
	}
	export, err := threadexport.Marshal(format, posts)
	if err != nil {
		return err
	}
	v.w.Header().Set("Content-Type", format.ContentType())
	v.w.Header().Set("Content-Disposition", fmt.Sprintf(`attachment; filename="%s.%s"`, name, format))
	_, _ = v.w.Write(export) // a visitor who has left needs no word
	return nil
}
